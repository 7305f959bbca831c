"""Attention under a block mask, the BlockMask object, and its builders."""

import copy
import io
import math
import pickle
from unittest import mock

import pytest
import torch
from matplotlib import pyplot
from matplotlib.figure import Figure

import ioattn
from accuracy import assert_accurate, assert_identical, check
from harness import (
    TILE_DIMS,
    Shape,
    attend,
    each_tile,
    needs_torchscript,
    poisoned_memory,
    random_inputs,
    random_mask,
    run,
)
from ioattn import BlockMask
from ioattn._native import _core

BLOCK_SIZES = [16, 24, 48, 64, 128, 256, (16, 128), (128, 16), (64, 192), (100, 37), (1000, 17)]


def layout_of(*rows, device="cpu"):
    return torch.tensor([[block == "#" for block in row] for row in rows], device=device)


def test_accuracy(device, dtype, causal):
    inputs = random_inputs(Shape(), device, dtype, dlse=True)
    check(inputs, causal=causal, block_mask=random_mask(200, 300, 32, device))


@pytest.mark.parametrize("block_size", BLOCK_SIZES, ids=str)
def test_block_sizes_with_ragged_edges(device, causal, block_size):
    mask = random_mask(401, 531, block_size, device, planes=(2,))
    for dim, v_dim in TILE_DIMS if device == "cuda" else TILE_DIMS[:1]:
        inputs = random_inputs(Shape(1, 401, 531, dim=dim, v_dim=v_dim), device)
        check(inputs, causal=causal, block_mask=mask)


@pytest.mark.parametrize("planes", [(), (1,), (4,), (1, 4), (3, 1), (3, 4)], ids=str)
@pytest.mark.parametrize("deterministic", [False, True])
def test_layouts_by_batch_and_head(device, planes, deterministic):
    """Query heads that share a KV head need not share their blocks."""
    inputs = random_inputs(Shape(3, 260, 270, heads=4, kv_heads=2), device)
    mask = random_mask(260, 270, 128, device, planes=planes)
    check(inputs, block_mask=mask, deterministic=deterministic)


@pytest.mark.parametrize(("queries", "keys"), [(130, 4500), (4500, 130), (1, 1), (15, 17)])
def test_long_and_short_sides(device, queries, keys):
    inputs = random_inputs(Shape(1, queries, keys, heads=1), device)
    for block_size in [48, 128]:
        mask = random_mask(queries, keys, block_size, device, density=0.6)
        check(inputs, block_mask=mask, deterministic=True)


@pytest.mark.parametrize("size", [16, 64, 128])
@pytest.mark.parametrize("deterministic", [False, True])
def test_empty_rows_and_columns(device, size, deterministic):
    inputs = random_inputs(Shape(1, 4 * size, 4 * size), device, dlse=True)
    mask = BlockMask(layout_of("....", ".#.#", "....", ".#..", device=device), size)
    out, lse, *gradients = check(inputs, block_mask=mask, deterministic=deterministic)
    empty = torch.arange(4 * size, device=device) // size % 2 == 0
    assert (lse[..., empty] == -math.inf).all()
    assert not any(tensor[:, empty].any() for tensor in (out, *gradients))


@pytest.mark.parametrize("density", [0, 1])
def test_no_blocks_and_all_blocks(device, causal, density):
    mask = random_mask(200, 300, 64, device, density=density)
    assert mask.density == density
    check(random_inputs(Shape(), device), causal=causal, block_mask=mask, deterministic=True)


@pytest.mark.parametrize("deterministic", [False, True])
def test_heavy_global_rows_and_columns(device, causal, deterministic):
    """They are scheduled before the rest. The heads have none, one and two."""
    shape = Shape(2, 3000, 3000, 3) if device == "cuda" else Shape(1, 900, 900, 3, dim=8)
    count = math.ceil(shape.queries / 64)
    layout = torch.eye(count, dtype=torch.bool, device=device).repeat(3, 1, 1)
    layout[1:, count // 2] = layout[1:, :, 0] = layout[2, -1] = layout[2, :, 5] = True
    options = {"causal": causal, "deterministic": deterministic}
    check(random_inputs(shape, device), block_mask=BlockMask(layout, 64), **options)


@each_tile
def test_hidden_tiles_are_never_read(device, dim, v_dim):
    inputs = random_inputs(Shape(1, 384, 500, dim=dim, v_dim=v_dim), device)
    mask = BlockMask(layout_of("#...", "..#.", "#.#.", device=device))
    expected = check(inputs, block_mask=mask, deterministic=True)
    for keys in [slice(128, 256), slice(384, 500)]:
        inputs.k[:, keys] = inputs.v[:, keys] = math.nan
    assert_identical(run(inputs, block_mask=mask, deterministic=True), expected)

    inputs.k[:, :128] = inputs.v[:, :128] = math.nan  # Only the middle queries are spared.
    results = run(inputs, block_mask=mask, deterministic=True)
    assert results.out[:, :128].isnan().all()
    assert torch.equal(results.out[:, 128:256], expected.out[:, 128:256])
    assert torch.equal(results.dq[:, 128:256], expected.dq[:, 128:256])


def test_nan_in_a_key_hidden_within_a_tile_leaves_the_output_alone(device):
    q, k, v, *_ = random_inputs(Shape(1, 32, 48), device)
    mask = BlockMask(layout_of("#.#", "###", device=device), 16)
    out, lse = attend(q, k, v, block_mask=mask)
    k[:, 20] = out[:, 16:] = lse[..., 16:] = math.nan
    assert_identical(attend(q, k, v, block_mask=mask), (out, lse))


@pytest.mark.parametrize("scale", [0.0, -0.125])
def test_scales(device, scale):
    check(random_inputs(Shape(), device), scale=scale, block_mask=random_mask(200, 300, 16, device))


def test_long_butterfly(device):
    length = 65_536 if device == "cuda" else 8192
    inputs = random_inputs(Shape(1, length, length, heads=2, kv_heads=1), device)
    mask = BlockMask.butterfly(length, device=device)
    with poisoned_memory():
        results = run(inputs, block_mask=mask)
    assert all(x.isfinite().all() for x in results)
    tokens = torch.arange(length, device=device).view(-1, 128)
    for block in [0, 37, len(tokens) - 1]:
        rows, keys = tokens[block], tokens[mask.layout[block]].flatten()
        q, k, v, dout, _ = inputs
        few = inputs._replace(q=q[:, rows], k=k[:, keys], v=v[:, keys], dout=dout[:, rows])
        out, lse, dq, *_ = results
        assert_accurate((out[:, rows], lse[..., rows], dq[:, rows], None, None), few)


def test_layout_is_copied_in_and_out(device):
    layout = random_mask(200, 300, 32, device).layout
    mask, original = BlockMask(layout, 32), layout.clone()
    layout.logical_not_()
    mask.layout.logical_not_()
    assert torch.equal(mask.layout, original)
    check(random_inputs(Shape(), device), block_mask=mask)


def test_transposed_and_expanded_layouts(device):
    layout = random_mask(300, 200, 32, device, planes=(2, 1)).layout.mT.expand(2, 2, -1, -1)
    mask = BlockMask(layout, 32)
    assert torch.equal(mask.layout, layout)
    check(random_inputs(Shape(), device), block_mask=mask)


def test_mask_made_in_inference_mode_serves_training(device):
    with torch.inference_mode():
        mask = random_mask(200, 300, 32, device)
    check(random_inputs(Shape(), device), block_mask=mask)


def through_torch_save(mask):
    file = io.BytesIO()
    torch.save(mask, file)
    return torch.load(io.BytesIO(file.getvalue()))


COPIES = {
    "pickle": lambda mask: pickle.loads(pickle.dumps(mask)),
    "deepcopy": copy.deepcopy,
    "torch-save": through_torch_save,
    "by-way-of-the-cpu": lambda mask: mask.to("cpu").to(mask.device),
}


@pytest.mark.parametrize("way", COPIES)
def test_copies(device, way):
    mask = random_mask(200, 300, (32, 48), device, planes=(2,))
    twin = COPIES[way](mask)
    assert (twin.block_size, twin.device) == ((32, 48), mask.device)
    assert torch.equal(twin.layout, mask.layout)
    q, k, v, *_ = random_inputs(Shape(), device)
    assert_identical(attend(q, k, v, block_mask=twin), attend(q, k, v, block_mask=mask))


def test_description(device):
    mask = BlockMask(layout_of("#...", "##..", device=device), (64, 32))
    assert (mask.density, mask.device.type) == (0.375, device)
    assert mask.to(device) is mask
    assert repr(mask) == (
        f"BlockMask(shape=(2, 4), block_size=(64, 32), density=37.50%, device='{mask.device}')"
    )


def test_plot(device):
    heads = [layout_of("#..", "##.", device=device), layout_of("#.#", "#..", device=device)]
    axes = Figure().subplots()
    assert BlockMask(torch.stack(heads), (64, 32)).plot(axes) is axes
    assert axes.images[0].get_array().tolist() == [[1, 0, 0.5], [1, 0.5, 0]]
    assert (axes.get_xlim(), axes.get_ylim()) == ((0, 96), (128, 0))


def test_plot_makes_its_own_figure(tmp_path):
    pyplot.switch_backend("agg")
    figure = BlockMask.butterfly(1024).plot().figure
    figure.savefig(tmp_path / "mask.png")
    pyplot.close(figure)
    assert figure.axes[0].get_title() == "density 50.00%"


ONES = torch.ones(2, 3, dtype=torch.bool)
BAD_MASKS = {
    "list": (lambda: BlockMask([[True]]), TypeError, "layout .*list"),
    "float": (lambda: BlockMask(ONES.float()), ValueError, "layout .*float32.*bool"),
    "bytes": (lambda: BlockMask(ONES.byte()), ValueError, "layout .*uint8.*bool"),
    "one-axis": (lambda: BlockMask(ONES[0]), ValueError, "layout .*2 to 4 axes"),
    "five-axes": (lambda: BlockMask(ONES[None, None, None]), ValueError, "layout .*2 to 4"),
    "small-blocks": (lambda: BlockMask(ONES, (16, 15)), ValueError, "layout .*size of 15"),
    "float-size": (lambda: BlockMask(ONES, 64.0), TypeError, "block_size .*float"),
    "three-sizes": (lambda: BlockMask(ONES, (16, 16, 16)), ValueError, "block_size .*pair"),
    "length": (lambda: BlockMask.butterfly(-1), ValueError, "length is -1"),
    "huge-length": (lambda: BlockMask.butterfly(2**64), ValueError, "length "),
    "builder-size": (lambda: BlockMask.butterfly(99, 0), ValueError, "block_size is 0"),
    "builder-pair": (lambda: BlockMask.butterfly(99, (16, 32)), TypeError, "block_size .*tuple"),
    "stride": (lambda: BlockMask.strided(99, stride=0), ValueError, "stride is 0"),
    "window": (lambda: BlockMask.sliding_window(99, window=(4, -1)), ValueError, "window's right"),
    "random": (lambda: BlockMask.bigbird(99, random_blocks=-1), ValueError, "random_blocks is -1"),
    "seed": (lambda: BlockMask.bigbird(99, seed=None), TypeError, "seed .*NoneType"),
}


@pytest.mark.parametrize("kind", BAD_MASKS)
def test_bad_mask(kind):
    build, error, message = BAD_MASKS[kind]
    with pytest.raises(error, match=f"^{message}"):
        build()


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ((3, 3), r"must be \(2, 3\)"),
        ((2, 1), r"must be \(2, 3\)"),
        ((2, 2, 3), "head count must be 1 or 4"),
        ((3, 4, 2, 3), "batch size must be 1 or 2"),
    ],
    ids=str,
)
def test_mask_that_does_not_fit(device, shape, cause):
    mask = BlockMask(torch.ones(shape, dtype=torch.bool, device=device))
    with pytest.raises(ValueError, match=rf"^block_mask .*{cause}"):
        run(random_inputs(Shape(heads=4, kv_heads=2), device), block_mask=mask)


def test_a_pattern_that_hides_nothing_takes_the_dense_kernels_if_it_fits(device):
    q, k, v, *_ = random_inputs(Shape(queries=200, keys=200), device)
    full, sparse = (BlockMask.butterfly(200, size, device=device) for size in (128, 64))
    with mock.patch.object(_core, "forward", wraps=_core.forward) as forward:
        for mask in full, sparse:
            ioattn.attention(q, k, v, block_mask=mask)
    assert ["blocks" in call.args[5] for call in forward.call_args_list] == [False, True]
    with pytest.raises(ValueError, match=r"^block_mask .*must be \(1, 2\)"):
        ioattn.attention(q[:, :100], k, v, block_mask=full)


@needs_torchscript
@pytest.mark.filterwarnings("ignore")
def test_a_traced_program_keeps_a_pattern_that_hides_nothing():
    mask, q = BlockMask.butterfly(128, 64), torch.randn(1, 256, 2, 16)
    traced = torch.jit.trace(lambda q: ioattn.attention(q, q, q, block_mask=mask), q[:, :128])
    with pytest.raises(RuntimeError, match="block_mask"):
        traced(q)


def test_layout_in_place_of_a_mask():
    with pytest.raises(TypeError, match=r"^block_mask .*Tensor.*ioattn\.BlockMask"):
        ioattn.attention(*random_inputs(Shape(), "cpu")[:3], block_mask=ONES)
