"""A program written for flash-attn, which test_flash_attn_shim.py runs. It takes a device."""

import copy
import sys
from importlib import import_module, metadata

import flash_attn
import torch
import transformers
from transformers.utils import import_utils

from accuracy import allowance, assert_no_faults, fault, largest

DESCRIPTION = "ioattn's stand-in"


def check_package():
    about = metadata.metadata("flash_attn")
    assert about["Version"] == f"{flash_attn.__version__}+ioattn"
    assert DESCRIPTION in about["Summary"]
    assert DESCRIPTION in flash_attn.__doc__
    assert flash_attn.flash_attn_interface.flash_attn_func is flash_attn.flash_attn_func
    for module in ["", ".flash_attn_interface", ".bert_padding", ".layers.rotary"]:
        theirs, ours = (
            import_module(f"{root}flash_attn{module}") for root in ["", "ioattn.compat."]
        )
        assert all(getattr(theirs, name) is getattr(ours, name) for name in ours.__all__)


def logits_and_gradient(model, batches):
    """Of the batches' real tokens, end to end. The gradient is that of the first q, k and v."""
    logits = []
    for batch in batches:
        real = batch.get("attention_mask", torch.ones_like(batch["input_ids"])).bool()
        logits.append(model(**batch, use_cache=False).logits[real])
    logits = torch.cat(logits)
    layer = model.model.layers[0].self_attn
    weights = [layer.q_proj.weight, layer.k_proj.weight, layer.v_proj.weight]
    gradients = torch.autograd.grad(logits.double().logsumexp(-1).sum(), weights)
    return logits.detach(), torch.cat(gradients)


def check_llama(device):
    """The accuracy rule, with the eager model in float32 as the truth."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 128, "intermediate_size": 32, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}

    def llama(implementation):
        config = transformers.LlamaConfig(**sizes, **heads, initializer_range=0.1)
        return transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation=implementation, dtype=torch.bfloat16
        ).to(device)

    eager, flash = llama("eager"), llama("flash_attention_2")
    assert flash.config._attn_implementation == "flash_attention_2"
    flash.load_state_dict(eager.state_dict())
    exact = copy.deepcopy(eager).float()

    ids = torch.randint(50, (3, 20), device=device)
    mask = torch.ones_like(ids)
    mask[0, :6] = mask[1, 15:] = 0
    positions = torch.cat([torch.arange(n, device=device) for n in (13, 7)])[None]
    dense, padded = {"input_ids": ids}, {"input_ids": ids, "attention_mask": mask}
    packed = {"input_ids": ids[:1], "position_ids": positions}
    apart = [{"input_ids": part} for part in ids[:1].split(13, dim=1)]
    for label, batch, plainly in [
        ("dense", dense, [dense]),
        ("padded", padded, [padded]),
        ("packed", packed, apart),
    ]:
        results = [logits_and_gradient(flash, [batch])]
        results += [logits_and_gradient(model, plainly) for model in (eager, exact)]
        faults = []
        for name, actual, plain, truth in zip(["out", "dq"], *results, strict=True):
            allowed = allowance(name, torch.bfloat16, largest(plain - truth), largest(truth))
            faults.append(fault(name, actual, truth, allowed))
        assert_no_faults(faults, label)


if __name__ == "__main__":
    device = sys.argv[1]
    if device == "cpu":  # transformers looks for flash-attn only beside a GPU.
        with_gpu = import_utils.is_torch_cuda_available
        import_utils.is_torch_cuda_available = lambda: True
        assert import_utils.is_flash_attn_2_available()  # It remembers the answer.
        import_utils.is_torch_cuda_available = with_gpu
        transformers.PreTrainedModel._flash_attn_can_dispatch = lambda *_, **__: True
    assert transformers.utils.is_flash_attn_2_available()
    check_package()
    check_llama(device)
    assert transformers.modeling_flash_attention_utils._flash_fn is flash_attn.flash_attn_func
