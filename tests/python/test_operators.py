"""The custom operators, under opcheck, torch.compile and torch.export."""

import io
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import ioattn
from accuracy import assert_identical
from cache_harness import bits, cache_call, copy_to
from cases import EVERYTHING, case
from harness import Shape, attend, differentiate, learned_among, random_inputs
from ioattn._native import _core
from ioattn._ops.float8 import SCALES
from ioattn._ops.options import Options
from ioattn._ops.schema import OPTION_NAMES
from ioattn.compat.flash_attn import flash_attn_func

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script", "ignore::FutureWarning")

SHAPE = Shape(queries=37, keys=70, heads=4, kv_heads=2)
each_case = pytest.mark.parametrize("features", ["", *EVERYTHING], ids=lambda f: f[:6] or "plain")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(function, device, **settings):
    """Inductor takes too long over C++ for every test."""
    backend = "inductor" if device == "cuda" else "aot_eager"
    return torch.compile(function, fullgraph=True, backend=backend, **settings)


def both_passes(function, inputs, options):
    return differentiate(partial(function, **options), inputs, **learned_among(options))


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "ioattn":
            self.calls[operator] = args
        return operator(*args, **kwargs or {})


def opcheck(recorder, names, learned=()):
    """Each operator, with the arguments that a public function gave it."""
    assert {operator.name() for operator in recorder.calls} == {f"ioattn::{n}" for n in names}
    for operator, arguments in recorder.calls.items():
        if operator.name().removeprefix("ioattn::") not in learned:
            arguments = torch.utils._pytree.tree_map_only(torch.Tensor, torch.detach, arguments)
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


@each_case
def test_opcheck_of_attention(device, features):
    inputs, options = case(features, SHAPE, device)
    with Recorder() as recorder:
        both_passes(attend, inputs, options | {"deterministic": True})
    opcheck(recorder, ["attention", "attention_backward"], learned=["attention"])


def merged_halves(q, k, v):
    parts = [
        ioattn.attention(q, k[:, keys], v[:, keys], deterministic=True, return_lse=True)
        for keys in (slice(30), slice(30, None))
    ]
    return ioattn.merge([out for out, _ in parts], [lse for _, lse in parts])


def test_opcheck_of_merge(device):
    with Recorder() as recorder:
        differentiate(merged_halves, random_inputs(SHAPE, device, dlse=True))
    recorder.calls = {op: args for op, args in recorder.calls.items() if "merge" in op.name()}
    opcheck(recorder, ["merge", "merge_backward"], learned=["merge"])


def test_opcheck_of_the_signed_weights():
    q, k, v, *_ = random_inputs(SHAPE, "cpu")
    with Recorder() as recorder:
        flash_attn_func(q, k, v, dropout_p=0.2, causal=True, return_attn_probs=True)
    opcheck(recorder, ["attention", "flash_attn_s_dmask"])


def finite_cache_call(lengths, device, **shape):
    call = cache_call(lengths, device, page_size=16, **shape)
    return call | {name: call[name].nan_to_num() for name in ("k_cache", "v_cache")}


def test_opcheck_of_the_cache(device):
    with Recorder() as recorder:
        ioattn.attention_with_cache(**finite_cache_call([40, 7], device, pairs=64), return_lse=True)
        ioattn.attention_with_cache(**finite_cache_call([40, 7], device, new=0))
    opcheck(recorder, ["append_and_attend", "attention_with_cache"])


@each_case
def test_one_graph_of_both_passes(device, features):
    inputs, options = case(features, SHAPE, device)
    options["deterministic"] = True
    expected = both_passes(attend, inputs, options)
    assert_identical(both_passes(compiled(attend, device), inputs, options), expected)


def test_compiled_merge(device):
    inputs = random_inputs(SHAPE, device, dlse=True)
    # Inductor would add up the two halves' gradients with other roundings.
    results = differentiate(compiled(merged_halves, "cpu"), inputs)
    assert_identical(results, differentiate(merged_halves, inputs))


def test_transposed_tensors(device):
    def heads_first(x):
        return x.transpose(1, 2).contiguous().transpose(1, 2)

    def model(q, k, v):
        return ioattn.attention(2 * q, k, v, deterministic=True, return_lse=True)

    inputs = random_inputs(Shape(queries=513, keys=513), device)
    moved = inputs._replace(v=heads_first(inputs.v), dout=heads_first(inputs.dout))
    results = differentiate(compiled(model, device), moved)
    assert_identical(results, differentiate(model, inputs))


def by_its_lengths(q, k, v):
    """Options that depend on the shapes."""
    window, anchor = (k.shape[1] // 2, 0), k.shape[1] - q.shape[1] - 1
    options = {"scale": q.shape[-1] ** -0.5, "window": window, "anchor": anchor}
    return ioattn.attention(q, k, v, deterministic=True, return_lse=True, **options)


SIZES = [SHAPE, SHAPE._replace(batch=3, queries=19, keys=133)]


def test_dynamic_shapes_compile_once(device):
    model = compiled(by_its_lengths, device, dynamic=True)
    for shape in [SHAPE._replace(batch=5), *SIZES[1:]]:
        inputs = random_inputs(shape, device)
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_identical(differentiate(model, inputs), differentiate(by_its_lengths, inputs))


@pytest.mark.parametrize("float8", [False, True])
def test_compiled_append_is_in_place(device, float8):
    call = cache_call([40, 7], device, page_size=16, pairs=64, float8=float8, room=20)
    twin = copy_to(device, call)
    step = partial(ioattn.attention_with_cache, causal=True, return_lse=True)
    assert_identical(compiled(step, device, dynamic=True)(**call), step(**twin))
    for name in ("k_cache", "v_cache"):
        assert torch.equal(bits(call[name]), bits(twin[name]))


@pytest.mark.gpu
def test_compiled_decoding_copies_no_cache():
    call = finite_cache_call([200_000], "cuda")
    step = torch.compile(ioattn.attention_with_cache, fullgraph=True)
    step(**call)
    torch.cuda.reset_peak_memory_stats()
    step(**call)
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    assert extra < call["k_cache"].nbytes / 10


def test_reduce_overhead(device):
    """On a GPU, the third call on replays a CUDA graph."""
    model = torch.compile(by_its_lengths, fullgraph=True, mode="reduce-overhead")
    torch._dynamo.utils.counters.clear()
    inputs = random_inputs(SHAPE, device)
    for step in range(4):
        inputs = inputs._replace(q=inputs.q.roll(step, 1))
        expected = differentiate(by_its_lengths, inputs)
        torch.compiler.cudagraph_mark_step_begin()
        assert_identical(differentiate(model, inputs), expected)
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == 0 or device == "cpu"


@pytest.mark.gpu
def test_reduce_overhead_draws_new_dropout_masks():
    q, k, v, *_ = random_inputs(SHAPE, "cuda")
    model = torch.compile(ioattn.attention, fullgraph=True, mode="reduce-overhead")
    # On a busy GPU, PyTorch's first replay can draw from offset 0, as a fresh generator's first use
    # does: the capture's reset of the offset, on another stream, may overtake the replay's value.
    torch.rand(1, device="cuda")
    outs = [model(q, k, v, dropout_p=0.5).clone() for _ in range(5)]
    assert len(torch.stack(outs).float().unique(dim=0)) == len(outs)


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, q, k, v):
        return self.function(q, k, v)


def saved_and_loaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file).module()


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_dynamic_shapes_trains_too(device, strict):
    batch, queries, keys = torch.export.dims("batch", "queries", "keys")
    shapes = {0: batch, 1: queries}, {0: batch, 1: keys}, {0: batch, 1: keys}
    example = random_inputs(SHAPE, device)[:3]
    model = Model(by_its_lengths)
    loaded = saved_and_loaded(
        torch.export.export(model, example, dynamic_shapes=shapes, strict=strict)
    )
    for shape in SIZES:
        inputs = random_inputs(shape, device)
        assert_identical(differentiate(loaded, inputs), differentiate(model, inputs))


def test_export_for_inference_trains_with_a_bias_and_a_block_mask(device):
    inputs, options = case("sparse-bias", SHAPE, device)
    options |= {"bias": options["bias"].detach(), "deterministic": True}
    model = Model(partial(ioattn.attention, **options))
    program = torch.export.export(model, inputs[:3])
    assert all(constant.dtype != torch.uint8 for constant in program.constants.values())
    results = []
    for function in (saved_and_loaded(program), model):
        leaves = [tensor.clone().requires_grad_() for tensor in inputs[:3]]
        results.append(torch.autograd.grad(function(*leaves), leaves, inputs.dout))
    assert_identical(*results)


def test_schemas_only_grow():
    """Saved programs hold them."""
    options = (
        "scale causal anchor deterministic dropout_p query_block key_block left right softcap"
        " allow_tf32 bias sinks alibi_slopes mask dropout_seed kv_lengths cu_seqlens_q cu_seqlens_k"
        " blocks prepared"
    )
    cache = (
        "q k_cache v_cache cache_lengths new_k new_v page_table cache_rows cache_starts cos sin"
        f" interleaved k_scale v_scale batch_invariant with_lse {options}"
    )
    released = {
        "attention": f"q k v with_lse with_rest {options}",
        "attention_backward": f"q k v out lse dout dlse rest with_dbias with_dsinks {options}",
        "attention_with_cache": cache,
        "append_and_attend": cache,
        "flash_attn_s_dmask": "q k spans alibi_slopes dropout_seed rows columns dropout_p scale"
        " causal softcap left right",
        "merge": "outs lses",
        "merge_backward": "outs lses dout dlse",
    }
    for name, text in released.items():
        arguments, names = getattr(torch.ops.ioattn, name).default._schema.arguments, text.split()
        assert [argument.name for argument in arguments[: len(names)]] == names
        assert all(argument.has_default_value() for argument in arguments[len(names) :])


def test_meta_tensors_give_shapes():
    q, k, v = (x.to("meta").requires_grad_() for x in random_inputs(SHAPE, "cpu")[:3])
    out, lse = merged_halves(q, k, v)
    assert (out.shape, lse.shape) == (q.shape, (SHAPE.batch, SHAPE.heads, SHAPE.queries))
    assert [x.shape for x in torch.autograd.grad(out.sum(), (q, k, v))] == [
        q.shape,
        k.shape,
        v.shape,
    ]


def test_a_trace_names_a_tensor_of_the_wrong_rank():
    q, k, v, *_ = random_inputs(SHAPE, "cpu")
    with pytest.raises(Exception, match=r"k has shape .* 4 axes"):
        compiled(ioattn.attention, "cpu")(q, k[0], v)


def test_a_compiled_program_does_not_prepare_its_block_mask_again(monkeypatch):
    mask, q = ioattn.BlockMask(torch.eye(2, dtype=torch.bool), 64), torch.randn(1, 128, 2, 8)
    expected = ioattn.attention(q, q, q, block_mask=mask)
    monkeypatch.delattr(_core, "prepare")
    assert torch.equal(compiled(ioattn.attention, "cpu")(q, q, q, block_mask=mask), expected)


def test_every_option_reaches_the_operators():
    """One that the schemas lacked would be off in compiled programs. The rest never reach them,
    but for the scales and allow_fp8, which are arguments of the 8-bit operator."""
    unlisted = Options.__annotations__.keys() - set(OPTION_NAMES)
    assert unlisted == {"batch_invariant", "heads_first", "out_heads_first", "allow_fp8", *SCALES}
