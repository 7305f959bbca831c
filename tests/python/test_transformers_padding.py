"""A padding mask is reduced once for all layers, and only where sdpa waits for the GPU too."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode

import ioattn
from harness import needs_torchscript
from test_transformers import WINDOW, build, eager_logits, tokens
from transformers_harness import (
    ROUNDING,
    calls_of_ioattn,
    check_generation,
    check_step,
    distance,
    generate,
    logits_of,
    padded,
    switch,
    transformers,
    using_ioattn,
)

#: Each kind of padding has these two rows, and reaches the library as these options.
KINDS = {
    "none": (["11111", "11111"], set()),
    "right": (["11110", "11000"], {"kv_lengths"}),
    "empty row": (["11111", "00000"], {"kv_lengths"}),
    "left": (["11111", "00111"], {"mask"}),
    "hole": (["11100", "10110"], {"mask"}),
}


@pytest.fixture(scope="module", autouse=True)
def _registered():
    ioattn.transformers.register()


def batch_of(kind, device="cpu", rows=slice(None)):
    mask = torch.tensor([list(map(int, row)) for row in KINDS[kind][0]], device=device)
    return {"input_ids": tokens(device, 5)[rows], "attention_mask": mask[rows]}


def padding_in(calls):
    """The options that stand for the padding, on which all calls must agree."""
    (names,) = {frozenset(call.keys() & {"mask", "kv_lengths"}) for call in calls}
    return names


@contextmanager
def counting_waits():
    """Gives a list that gets the name of each method that would wait for a GPU."""
    waits = []

    def counted(name):
        method = getattr(torch.Tensor, name)
        return lambda *arguments: waits.append(name) or method(*arguments)

    names = "tolist", "item", "nonzero", "cpu", "equal", "__bool__", "__int__"
    with mock.patch.multiple(torch.Tensor, **{name: counted(name) for name in names}):
        yield waits


@pytest.mark.parametrize("rows", [slice(None), slice(1, None)], ids=["batch", "row"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["llama", "gpt_oss", "bert", "modernbert"])
def test_each_kind_of_padding_takes_its_cheapest_form(name, kind, rows):
    model, inputs = build(name), batch_of(kind, rows=rows)
    with using_ioattn(model) as calls:
        logits = model(**inputs).logits
    assert padding_in(calls) == KINDS[kind][1]
    # Padded queries, too, get what the mask gives them.
    unreadable = mock.patch("ioattn.transformers._describe.can_read", return_value=False)
    with unreadable, using_ioattn(model) as calls:
        torch.testing.assert_close(logits, model(**inputs).logits)
    assert padding_in(calls) == {"mask"}
    if inputs["attention_mask"].any():
        check_step(model, inputs)


@pytest.mark.parametrize("kind", ["none", "right", "empty row"])
@pytest.mark.parametrize("name", ["llama", "bert"])
def test_reduced_padding_on_each_device(name, kind, device):
    check_step(build(name, device), batch_of(kind, device))


def test_layers_share_their_options_and_transpose_nothing():
    model = build("llama")
    with using_ioattn(model) as calls:
        model(**batch_of("right"))
    assert calls[0]["kv_lengths"] is calls[1]["kv_lengths"]
    q = torch.randn(2, 4, 5, 16, requires_grad=True)
    out, _ = transformers.AttentionInterface()["ioattn"](torch.nn.Module(), q, q, q, None)
    assert out.is_contiguous()
    assert [node.variable is q for node, _ in out.grad_fn.next_functions] == [True] * 3


@pytest.mark.parametrize("rows", [slice(None), slice(1, None)], ids=["batch", "row"])
@pytest.mark.parametrize("kind", ["none", "right", "left"])
@pytest.mark.parametrize("name", ["llama", "bert"])
def test_forward_pass_waits_once(name, kind, rows):
    """For a single row, that wait also covers its position_ids."""
    model, inputs = build(name), batch_of(kind, rows=rows)
    with counting_waits() as waits:
        model(**inputs)
    assert len(waits) == 1


@pytest.mark.parametrize("case", ["decoding", "later piece", "beyond the window"])
@torch.no_grad()
def test_other_passes_never_wait(case):
    model = build("mistral" if case == "beyond the window" else "llama")
    ids, cache = tokens(length=2 * WINDOW), transformers.DynamicCache(config=model.config)
    start = {"decoding": -1, "later piece": -3}.get(case, 0)
    if start:
        model(ids[:, :start], past_key_values=cache)
    with counting_waits() as waits:
        model(ids[:, start:], torch.ones_like(ids), past_key_values=cache)
    assert not waits


def test_prompt_in_a_static_cache_needs_no_mask():
    """The queries are anchored at the start. The slots after them count as padding, unless the
    release of transformers drops a mask of ones."""
    model, inputs = build("llama"), batch_of("none")
    check_generation(model, inputs, 3)
    with using_ioattn(model) as calls:
        generate(model, inputs, 3, cache_implementation="static", disable_compile=True)
    assert "mask" not in padding_in(calls[:2])
    assert calls[0]["anchor"] == 0


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("rows", [slice(None), slice(1, None)], ids=["batch", "row"])
@pytest.mark.parametrize("kind", ["none", "right"])
def test_checkpoints_recompute_with_the_same_options(kind, rows, reentrant):
    model, inputs = build("llama").train(), batch_of(kind, rows=rows) | {"use_cache": False}
    parameters = list(model.parameters())
    expected = torch.autograd.grad(eager_logits(model, inputs).square().sum(), parameters)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with using_ioattn(model) as calls:
        logits_of(model, inputs).square().sum().backward()
    assert (len(calls), padding_in(calls)) == (4, KINDS[kind][1])
    assert distance([parameter.grad for parameter in parameters], expected) < ROUNDING


@pytest.mark.parametrize("side", ["left", "right"])
def test_model_that_edits_its_mask_sees_the_padding(side):
    check_step(build("doge"), padded(tokens(), side))


def mask_for(padding):
    embeddings = torch.empty(*padding.shape, 0, device=padding.device)
    config = transformers.LlamaConfig(attn_implementation="ioattn")
    return transformers.masking_utils.create_causal_mask(config, embeddings, padding, None)


def attend_under(mask, q):
    return transformers.AttentionInterface()["ioattn"](torch.nn.Module(), q, q, q, mask)[0]


def test_reduced_mask_still_broadcasts_and_moves():
    padding, q = batch_of("right")["attention_mask"], torch.randn(2, 2, 5, 16)
    expected = attend_under(mask_for(padding[[1, 1]]).tensor(), q)
    assert distance(attend_under(mask_for(padding[1:]), q), expected) < ROUNDING
    with calls_of_ioattn() as calls:
        attend_under(mask_for(padding[1:]).to("meta"), q[:1].to("meta"))
    assert calls[0]["kv_lengths"].is_meta


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("rows", [slice(None), slice(1, None)], ids=["batch", "row"])
@pytest.mark.parametrize(
    "tool", ["compile", "export", pytest.param("jit", marks=needs_torchscript), "vmap"]
)
def test_trace_of_an_unpadded_batch_serves_a_padded_one(tool, rows):
    ones, left = (batch_of(kind, rows=rows)["attention_mask"] for kind in ("none", "left"))
    q, config = torch.randn(len(ones), 2, 5, 16), build("llama").config

    class Layer(torch.nn.Module):
        def forward(self, padding, q):
            mask = transformers.masking_utils.create_causal_mask(config, q[:, 0], padding, None)
            return attend(self, q, q, q, mask)[0]

    layer, attend = Layer(), transformers.AttentionInterface()["ioattn"]
    if tool == "vmap":
        out = torch.vmap(layer, (0, None))(torch.stack([ones, left]), q)[1]
    elif tool == "export":
        out = torch.export.export(layer, (ones, q)).module()(left, q)
    elif tool == "jit":
        out = torch.jit.trace(layer, (ones, q))(left, q)
    else:
        torch.compiler.reset()
        compiled = torch.compile(layer, fullgraph=True, backend="eager")
        compiled(ones, q)
        out = compiled(left, q)
    assert distance(out, layer(left, q)) < ROUNDING


@pytest.mark.parametrize("rows", [1, 2])
def test_tensors_without_values_keep_their_mask(rows):
    for place in (FakeTensorMode(), torch.device("meta")):
        with place, calls_of_ioattn() as calls:
            attend_under(mask_for(torch.ones(rows, 5)), torch.empty(rows, 2, 5, 16))
        assert padding_in(calls) == {"mask"}


@pytest.mark.parametrize("rows", [slice(None), slice(1, None)], ids=["batch", "row"])
@torch.no_grad()
def test_cuda_graph_keeps_its_mask(rows, device, monkeypatch):
    """The CPU can only pretend to capture one."""
    model, inputs = build("llama", device), batch_of("none", device, rows)
    left = batch_of("left", device, rows)
    expected = model(**left).logits
    if device == "cpu":
        for name in ("is_initialized", "is_current_stream_capturing"):
            monkeypatch.setattr(torch.cuda, name, lambda: True)
        with using_ioattn(model) as calls, counting_waits() as waits:
            model(**inputs)
        assert (padding_in(calls), waits) == ({"mask"}, [])
        return
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        logits = model(**inputs).logits
    inputs["attention_mask"].copy_(left["attention_mask"])
    graph.replay()
    assert distance(logits, expected) < ROUNDING


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("rows", [slice(None), slice(1, None)], ids=["batch", "row"])
def test_compiled_layers_need_one_graph_for_all_kinds_of_padding(rows, training):
    model, graphs = build("llama").train(training), []
    batches = [batch_of(kind, rows=rows) | {"use_cache": False} for kind in KINDS]
    batches = [inputs for inputs in batches if inputs["attention_mask"].any()]
    expected = [eager_logits(model, inputs) for inputs in batches]

    def backend(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    for layer in switch(model, "ioattn").model.layers:
        layer.compile(fullgraph=True, backend=backend)
    assert distance([logits_of(model, inputs) for inputs in batches], expected) < ROUNDING
    assert len(graphs) == 1
