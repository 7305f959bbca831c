"""Small random models against eager attention and sdpa: every type under IOATTN_TEST_ALL=1."""

import inspect
import os
import re
import warnings
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves

import ioattn
from ioattn.transformers._config import layers_of
from tiny_inputs import inputs_for
from tiny_models import is_small, model_classes, tiny_config, tiny_model
from transformers_harness import ROUNDING, calls_of_ioattn, distance, transformers

#: The inputs that each must be tested on.
SAMPLE = {
    "llama": {"text"},
    "deberta-v2": {"text"},
    "bridgetower": {"image"},
    "conditional_detr": {"image"},
    "deepseek_v4": {"text"},
    "deepseek_v32": {"text"},
    "diffusion_gemma": {"text"},
    "florence2": {"image"},
    "llava": {"text", "image"},
    "qwen3_vl": {"text", "image"},
    "gemma4_audio": {"audio"},
    "nemotron_asr_streaming_encoder": {"audio"},
    "qwen2_audio": {"text", "audio"},
    "whisper": {"audio"},
}
#: Patterns of the type and batch that ioattn refuses, and the keyword that its error names.
REFUSED = {"deepseek_v4 offsets": "cu_seq_lens_q", "inkling2.*": "sinks"}
#: Neither has a flash path. Their layers make masks of their own, which say all there is to say.
NOT_PACKED = {"doge", "glm5_next", "glm5_next_text"}
PACKING = "position_ids", "cu_seq_lens_q"
#: The tokens of padding, or of the first packed sample.
CUT = 7


def padded(inputs, side):
    """Pads the last row of the text or, failing that, of the sound."""
    main = next(
        (
            inputs[name]
            for name in ("input_ids", "input_features", "input_values")
            if name in inputs
        ),
        None,
    )
    if main is None:
        return None
    mask = torch.ones(2, main.shape[1] if "input_ids" in inputs else max(main.shape[1:])).long()
    mask[-1, slice(CUT) if side == "left" else slice(-CUT, None)] = 0
    return inputs | {"attention_mask": mask}


def flattened(inputs, by):
    """The first row, as two samples."""
    if "input_ids" not in inputs:
        return None
    row = {name: tensor[: len(tensor) // 2] for name, tensor in inputs.items()}
    length = row["input_ids"].shape[1]
    if by == "position_ids":
        return row | {by: torch.cat([torch.arange(CUT), torch.arange(length - CUT)])[None]}
    offsets = torch.tensor([0, CUT, length], dtype=torch.int32)
    return row | {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}


def batches(model, inputs):
    accepted = inspect.signature(model.forward).parameters
    found = {"plain": inputs}
    if "attention_mask" in accepted:
        found |= {side: padded(inputs, side) for side in ("left", "right")}
    if "position_ids" in accepted:
        found["position_ids"] = flattened(inputs, "position_ids")
        found["no cache"] = found["position_ids"] and found["position_ids"] | {"use_cache": False}
    if "decoder_input_ids" not in inputs:  # An encoder and a decoder cannot share offsets.
        found["offsets"] = flattened(inputs, "offsets")
    return {name: batch for name, batch in found.items() if batch}


@contextmanager
def as_reference(batch):
    """Makes eager attention and sdpa keep the text's samples apart where flash attention would."""
    get_interface = transformers.AttentionInterface.get_interface
    length = batch["input_ids"].shape[1] if "input_ids" in batch else None

    def get(self, name, default):
        def attend(module, query, key, value, attention_mask=None, *rest, **keywords):
            if name == "sdpa" and keywords.get("softcap"):
                raise NotImplementedError("sdpa has no softcap")
            told = any(n in batch and getattr(keywords.get(n), "ndim", 3) < 3 for n in PACKING)
            if told and query.shape[2] == key.shape[2] == length:
                attention_mask = apart(attention_mask, length, name, module, keywords)
            function = get_interface(self, name, default)
            return function(module, query, key, value, attention_mask, *rest, **keywords)

        return attend

    # sdpa leaves an unpadded batch's mask out, which costs Doge and PaliGemma their causality.
    with (
        mock.patch.object(transformers.AttentionInterface, "get_interface", get),
        mock.patch.object(
            transformers.masking_utils, "_ignore_causal_mask_sdpa", return_value=False
        ),
    ):
        yield


def apart(mask, length, implementation, module, keywords):
    second = torch.arange(length) >= CUT
    visible = (second[:, None] == second)[None, None]
    if mask is None:
        causal = keywords.get("is_causal", getattr(module, "is_causal", False))
        visible = visible.tril() if causal and implementation == "sdpa" else visible
        mask = torch.zeros(1, 1, length, length)
    return mask & visible if mask.dtype == torch.bool else mask.masked_fill(~visible, -torch.inf)


def outputs(model, batch):
    """Without padded tokens, since one that sees no key has no defined result."""
    torch.manual_seed(0)
    result = model(**{name: copy_of(value) for name, value in batch.items()})
    if isinstance(result, dict):
        result = [value for name, value in result.items() if not name.endswith("attentions")]
    tensors = [x for x in tree_leaves(result) if torch.is_tensor(x) and x.numel()]
    tensors = [x for x in tensors if x.is_floating_point()] or [x.float() for x in tensors]
    if (mask := batch.get("attention_mask")) is not None:
        tensors = [x[mask.bool()] if x.shape[:2] == mask.shape else x for x in tensors]
    return tensors


def first_k(scores, k, dim):
    indices = torch.arange(k).expand(len(scores), k)
    return scores.gather(dim, indices), indices


def copy_of(value):
    return value.clone() if torch.is_tensor(value) else value


def references(models, batch):
    """From the implementations that run on this batch, and give numbers."""
    found = {}
    for name, model in models.items():
        try:
            with as_reference(batch):
                tensors = outputs(model, batch)
        except Exception:
            continue
        if tensors and not any(tensor.isnan().any() for tensor in tensors):
            found[name] = tensors
    return found


def error(actual, expected):
    pairs = [
        [x.nan_to_num(torch.nan, 0, 0).clamp(-1e9, 1e9) for x in pair]
        for pair in zip(actual, expected, strict=True)
    ]
    return (
        torch.tensor([0.0 if torch.equal(*pair) else distance(*pair) for pair in pairs])
        .max()
        .item()
    )


def build_references(kind):
    """A config, its models by implementation, and their inputs. It raises if none will run."""
    failures = []
    for narrow in (True, False):
        try:
            config = tiny_config(kind, narrow)
            if not is_small(kind, config):
                raise ValueError("it stays large")
            default = tiny_model(kind, config, None)
            inputs, errors = inputs_for(default)
            if not inputs:
                raise ValueError(f"it runs on none of the inputs: {errors}")
        except Exception as failure:
            failures.append(failure)
            continue
        models = {"eager": default}
        if default.config._attn_implementation == "sdpa":
            models = {"eager": tiny_model(kind, config, "eager"), "sdpa": default}
        return config, models, inputs
    raise failures[0]


def load(kind, config):
    """With ioattn: the model, or None if it is refused, and all that the user is told."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            model = tiny_model(kind, config, "ioattn")
        except ValueError as refusal:
            return None, str(refusal)
    return model, " ".join(str(warning.message) for warning in caught)


def errors_on(batch, model, models):
    """By implementation, the errors that are more than rounding."""
    expected = references(models, batch)
    assert expected or batch.keys() & {"attention_mask", *PACKING}
    # Where the two disagree, transformers' default counts.
    if len(expected) == 2 and not error(*expected.values()) < ROUNDING:
        del expected["eager"]
    actual = outputs(model, batch) if expected else None
    errors = {name: error(actual, tensors) for name, tensors in expected.items()}
    return {name: size for name, size in errors.items() if not size < ROUNDING}


@pytest.fixture
def calls():
    with calls_of_ioattn() as seen:
        yield seen


def not_warmed(config, calls):
    """The head dims and the options of the calls whose kernels a warm-up would miss."""
    switches = {"left": "window", **{name: name for name in ("mask", "bias", "softcap", "sinks")}}
    needs = {(*call["dims"], *(switches[x] for x in switches if x in call)) for call in calls}
    warmed = {(layer.dim, layer.v_dim): layer for layer in layers_of(config)}
    return [
        need
        for need in needs
        if need[:2] not in warmed or not all(getattr(warmed[need[:2]], name) for name in need[2:])
    ]


@pytest.mark.parametrize("kind", model_classes() if os.environ.get("IOATTN_TEST_ALL") else SAMPLE)
@pytest.mark.filterwarnings("ignore")
@torch.no_grad()
def test_model_type(kind, calls, monkeypatch):
    ioattn.transformers.register()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    try:
        config, models, inputs = build_references(kind)
    except Exception as failure:
        if kind in SAMPLE:
            raise
        pytest.skip(f"no small {kind} runs without ioattn either: {failure!r:.300}")
    assert inputs.keys() >= SAMPLE.get(kind, set())
    model, told = load(kind, config)
    if model is None:
        assert 'cannot use attn_implementation="ioattn"' in told
        assert kind not in SAMPLE
        return

    if hasattr(config, "num_queries"):  # A detector ranks proposals whose scores all but tie.
        monkeypatch.setattr(torch, "topk", first_k)
    wrong = {}
    for modality in inputs:
        for name, batch in batches(model, inputs[modality]).items():
            if words := [REFUSED[case] for case in REFUSED if re.match(case, f"{kind} {name}")]:
                with pytest.raises(NotImplementedError, match=words[0]):
                    outputs(model, batch)
            elif kind in NOT_PACKED and batch.keys() & PACKING:
                continue
            elif errors := errors_on(batch, model, models):
                wrong[modality, name] = errors
    assert not wrong
    assert bool(calls or words) != (f"no effect on {type(model).__name__}," in told)
    if calls:
        assert not not_warmed(config, calls)
