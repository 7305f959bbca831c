"""Samples that are packed into one row stay apart, whichever way the batch says so."""

from functools import partial

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import ioattn
from test_transformers import build, eager_logits, tokens
from transformers_harness import ROUNDING, VISIBLE, distance, logits_of, switch, transformers

SIZES = [70, 1, 129]
LAYER = torch.nn.Module().eval()
create_causal_mask = transformers.masking_utils.create_causal_mask
attend = pytest.importorskip("ioattn.transformers._attend").attend


@pytest.fixture(scope="module", autouse=True)
def _registered():
    ioattn.transformers.register()


def samples(device="cpu"):
    return tokens(device, sum(SIZES))[0].split(SIZES)


def collated(device="cpu", **options):
    collate = transformers.DataCollatorWithFlattening(**options)
    batch = collate([{"input_ids": sample} for sample in samples()])
    return {name: x.to(device) if torch.is_tensor(x) else x for name, x in batch.items()}


def one_by_one(model):
    logits = [eager_logits(model, {"input_ids": ids[None]}) for ids in samples(model.device)]
    switch(model, "ioattn")
    return torch.cat(logits)


BATCHES = {
    "defaults": collated,
    "mask of ones": lambda device: (
        collated(device)
        | {"attention_mask": torch.ones(1, sum(SIZES), dtype=torch.int64, device=device)}
    ),
    "no cache": lambda device: collated(device) | {"use_cache": False},
    "offsets": lambda device: (
        collated(device, return_flash_attn_kwargs=True) | {"use_cache": False}
    ),
}


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_flattened_batch(name, batch, device):
    model = build(name, device)
    expected = one_by_one(model)
    logits = logits_of(model, BATCHES[batch](device))
    assert distance(logits, expected) < ROUNDING
    assert (
        distance(logits_of(model, {"input_ids": collated(device)["input_ids"]}), expected) > VISIBLE
    )
    gradients = [
        torch.autograd.grad(x.square().sum(), model.parameters()) for x in (logits, expected)
    ]
    assert distance(*gradients) < ROUNDING


@torch.no_grad()
def test_flattened_batch_in_an_encoder():
    """Its layers get no mask at all."""
    model = build("eurobert")
    expected = one_by_one(model)
    assert distance(logits_of(model, collated()), expected) < ROUNDING


@pytest.mark.parametrize("case", ["gaps", "padding", "4-D mask"])
@torch.no_grad()
def test_positions_that_mark_no_samples(case):
    """transformers' flash attention splits none of these, and neither does eager attention."""
    inputs = {"input_ids": tokens()[:1], "position_ids": (torch.arange(21)[None] - 5).clamp(min=0)}
    if case == "gaps":
        inputs["position_ids"] = 3 * torch.arange(21)[None]
    elif case == "padding":
        inputs["attention_mask"] = (torch.arange(21)[None] >= 2).long()
    else:
        inputs["attention_mask"] = torch.full((1, 1, 21, 21), -torch.inf).triu(1)
    model = build("llama")
    assert distance(logits_of(model, inputs), eager_logits(model, inputs)) < ROUNDING


@pytest.mark.parametrize("compiled", ["nothing", "layers", "model", "mask and model"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_reused_mask_follows_refilled_positions(mode, compiled):
    model, ids, make_mask = build("llama"), tokens()[:1], create_causal_mask
    fills = [torch.arange(21)[None] % period for period in (21, 8, 5, 21)]
    inputs = {"input_ids": ids, "use_cache": False}
    expected = [eager_logits(model, inputs | {"position_ids": fill}) for fill in fills]
    switch(model, "ioattn")
    torch.compiler.reset()
    if compiled != "nothing":
        for part in model.model.layers if compiled == "layers" else [model]:
            part.compile(fullgraph=True, backend="eager")
    if compiled == "mask and model":
        make_mask = torch.compile(make_mask, backend="eager")
    with mode():
        mask = make_mask(model.config, torch.empty(1, 21, 0), torch.ones_like(ids), None)
        buffer = torch.empty_like(ids)
        for fill, logits in zip(fills, expected, strict=True):
            found = model(**inputs, attention_mask=mask, position_ids=buffer.copy_(fill)).logits
            assert distance(found[0], logits) < ROUNDING


def attend_twice(mask, q, position_ids):
    """Two layers that take their mask as it is, as a pipeline's later stage does."""
    outs = [attend(LAYER, q, q, q, mask, position_ids=position_ids)[0] for _ in range(2)]
    return torch.stack(outs)


def attend_apart(q, period):
    parts = [sdpa(part, part, part, is_causal=True) for part in q.split(period, 2)]
    return torch.cat(parts, 2).transpose(1, 2).expand(2, -1, -1, -1, -1)


@pytest.mark.parametrize("later", ["eager", "compiled", "captured"])
@pytest.mark.parametrize("made_from_positions", [False, True])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_mask_that_outlives_its_graph_follows_refilled_positions(
    mode, made_from_positions, later, monkeypatch
):
    config, q = build("llama").config, torch.randn(1, 2, 21, 8)

    def first_stage(positions):
        given = positions if made_from_positions else None
        mask = create_causal_mask(config, torch.empty(1, 21, 0), None, None, position_ids=given)
        return mask, attend_twice(mask, q, positions)

    torch.compiler.reset()
    compile = partial(torch.compile, fullgraph=True, backend="aot_eager")
    second_stage = compile(attend_twice) if later == "compiled" else attend_twice
    with mode():
        positions = torch.arange(21)[None].clone()
        mask, out = compile(first_stage)(positions)
        assert distance(out, attend_apart(q, 21)) < ROUNDING
        if later == "captured":
            for name in ("is_initialized", "is_current_stream_capturing"):
                monkeypatch.setattr(torch.cuda, name, lambda: True)
        for period in (8, 5, 21):
            positions.copy_(torch.arange(21) % period)
            assert distance(second_stage(mask, q, positions), attend_apart(q, period)) < ROUNDING


@pytest.mark.parametrize("tracer", ["compile", "export"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_positions_may_be_refilled_within_a_graph(mode, tracer):
    config = build("llama").config

    class Model(torch.nn.Module):
        def forward(self, q, positions):
            mask = create_causal_mask(config, torch.empty(1, 21, 0), None, None)
            before = attend_twice(mask, q, positions)
            positions[0].remainder_(8)
            return before, attend_twice(mask, q, positions)

    torch.compiler.reset()
    with mode():
        q, positions = torch.randn(1, 2, 21, 8), torch.arange(21)[None].clone()
        if tracer == "compile":
            model = torch.compile(Model(), fullgraph=True, backend="aot_eager")
        else:
            model = torch.export.export(Model(), (q, positions.clone())).module()
        assert distance(model(q, positions), [attend_apart(q, n) for n in (21, 8)]) < ROUNDING


@torch.no_grad()
def test_cuda_graph_does_not_keep_the_samples_of_its_warmup(device, monkeypatch):
    """The CPU can only pretend to capture one, and refills behind the back of the version."""
    model, ids = build("llama", device), tokens(device)[:1]
    positions = torch.arange(21, device=device)[None]
    inputs = {"input_ids": ids, "position_ids": positions % 8, "use_cache": False}
    expected = eager_logits(model, inputs)
    config, embeddings = switch(model, "ioattn").config, torch.empty(1, 21, 0, device=device)
    mask = create_causal_mask(config, embeddings, None, None)
    inputs |= {"position_ids": positions, "attention_mask": mask}
    model(**inputs)
    if device == "cpu":
        positions.data.remainder_(8)
        with monkeypatch.context() as patch:
            for name in ("is_initialized", "is_current_stream_capturing"):
                patch.setattr(torch.cuda, name, lambda: True)
            logits = model(**inputs).logits
    else:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            logits = model(**inputs).logits
        positions.remainder_(8)
        graph.replay()
    assert distance(logits[0], expected) < ROUNDING


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_samples_are_counted_once_for_all_layers(mode):
    model = build("llama")
    with mode(), torch.profiler.profile() as profile:
        model(**collated())
    assert [event.name for event in profile.events()].count("aten::nonzero") == 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_graph_counts_samples_once_for_all_layers(mode):
    model, targets = build("llama"), []

    def backend(graph, _):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    torch.compiler.reset()
    model.compile(backend=backend)
    with mode():
        model(**collated())
    assert sum("sequence_offsets" in target for target in targets) == 1


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_compiled_model_has_one_graph_and_no_square_tensor(name, batch):
    model, graphs = build(name), []
    expected = one_by_one(model)

    def backend(graph, _):
        graphs.append(graph.print_readable(print_output=False))
        return graph

    torch.compiler.reset()
    model.compile(backend=backend)
    assert distance(logits_of(model, BATCHES[batch]("cpu")), expected) < ROUNDING
    assert len(graphs) == 1
    assert "200, 48]" in graphs[0]
    assert "200, 200]" not in graphs[0]


@pytest.mark.parametrize("batch", ["mask of ones", "offsets"])
def test_compiled_training_with_checkpoints(batch, device):
    model = build("llama", device).train()
    parameters = list(model.parameters())
    expected = torch.autograd.grad(one_by_one(model).square().sum(), parameters)
    model.gradient_checkpointing_enable()
    torch.compiler.reset()
    # Later releases' own layers have side effects, which a compiled checkpoint forbids.
    whole = transformers.__version__.startswith("5.17.")
    uses_inductor = device == "cuda" or batch == "mask of ones"  # Inductor is slow on the CPU.
    model.compile(fullgraph=whole, backend="inductor" if uses_inductor else "aot_eager")
    logits = logits_of(model, BATCHES[batch](device) | {"use_cache": False})
    assert distance(torch.autograd.grad(logits.square().sum(), parameters), expected) < ROUNDING


@pytest.mark.parametrize("batch", ["defaults", "no cache"])
@torch.no_grad()
def test_samples_stay_apart_where_they_cannot_be_counted(batch, device, monkeypatch):
    """That is while a CUDA graph is captured, which the CPU can only pretend."""
    model, inputs = build("llama", device), BATCHES[batch](device)
    expected = one_by_one(model)
    del inputs["labels"]
    if device == "cpu":
        for module in ("_attend", "_describe"):
            monkeypatch.setattr(f"ioattn.transformers.{module}.can_count", lambda _: False)
            monkeypatch.delattr(f"ioattn.transformers.{module}.offsets_of")
    logits = logits_of(model, inputs)
    if device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            logits = logits_of(model, inputs)
        graph.replay()
    assert distance(logits, expected) < ROUNDING


@torch.no_grad()
def test_model_without_values_still_runs():
    model = build("llama", "meta")
    assert model(tokens("meta")[:1]).logits.shape[:2] == (1, 21)


def test_exported_model_needs_only_the_attention_operators():
    """A process that loads it imports ioattn, but need not have transformers."""
    model, inputs = build("llama"), BATCHES["no cache"]("cpu")
    del inputs["labels"]
    expected = one_by_one(model)
    program = torch.export.export(model, (), inputs)
    assert "sequence_offsets" not in program.graph_module.code
    assert distance(program.module()(**inputs).logits[0], expected) < ROUNDING
