"""Makes inputs, and runs both passes on them."""

import math
import subprocess
import sys
from collections import namedtuple
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves

import ioattn
from ioattn._native import _core

DTYPES = {
    "cpu": [torch.float16, torch.bfloat16, torch.float32, torch.float64],
    "cuda": [torch.float16, torch.bfloat16, torch.float32],
}

# The (dim, v_dim) of each of a GPU's tile shapes.
TILE_DIMS = [(64, 64), (128, 128), (256, 256), (192, 128)]
#: On Hopper, a cluster divides the last pair's columns.
each_tile = pytest.mark.parametrize(
    ("dim", "v_dim"), [*TILE_DIMS, pytest.param(512, 512, marks=pytest.mark.gpu)]
)
needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="needs TorchScript")


class Shape(NamedTuple):
    batch: int = 2
    queries: int = 200
    keys: int = 300
    heads: int = 2
    kv_heads: int | None = None
    dim: int = 64
    v_dim: int | None = None

    def __str__(self):
        heads = f"{self.heads}on{self.kv_heads or self.heads}"
        dims = f"{self.dim}v{self.v_dim or self.dim}"
        return f"b{self.batch}-{self.queries}x{self.keys}-h{heads}-d{dims}"


class Inputs(NamedTuple):
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    dout: torch.Tensor
    dlse: torch.Tensor | None = None

    def map(self, function):
        return Inputs(*(None if tensor is None else function(tensor) for tensor in self))


class Results(NamedTuple):
    out: torch.Tensor
    lse: torch.Tensor
    dq: torch.Tensor
    dk: torch.Tensor
    dv: torch.Tensor


def results_with(*tensors, **gradients):
    """Results, followed by the gradients of the options that require one: dbias and dsinks."""
    kind = namedtuple("Results", [*Results._fields, *gradients]) if gradients else Results
    return kind(*tensors, *gradients.values())


def with_tokens(results, queries, keys):
    out, lse, dq, dk, dv = results
    return Results(out[:, queries], lse[..., queries], dq[:, queries], dk[:, keys], dv[:, keys])


def learned_among(options):
    return {
        name: options[name]
        for name in ("bias", "sinks")
        if options.get(name) is not None and options[name].requires_grad
    }


def sharpest(device):
    """The dtype for a test that runs in one. On a GPU each further dtype costs a compile."""
    return torch.bfloat16 if device == "cuda" else torch.float64


def accumulator_of(dtype):
    return torch.promote_types(dtype, torch.float32)


def random_inputs(shape, device, dtype=torch.bfloat16, *, dlse=False, seed=0):
    """Standard normal values, the same on every device."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*size, dtype=dtype):
        values = torch.randn(size, generator=generator, dtype=accumulator_of(dtype))
        return values.to(device).to(dtype)

    batch, queries, keys, heads, kv_heads, dim, v_dim = shape
    return Inputs(
        q=normal(batch, queries, heads, dim),
        k=normal(batch, keys, kv_heads or heads, dim),
        v=normal(batch, keys, kv_heads or heads, v_dim or dim),
        dout=normal(batch, queries, heads, v_dim or dim),
        dlse=normal(batch, heads, queries, dtype=accumulator_of(dtype)) if dlse else None,
    )


def heads_first(shape, device, dtype=None):
    """q, k and v, as FlexAttention takes them."""
    return [x.transpose(1, 2) for x in random_inputs(shape, device, dtype or sharpest(device))[:3]]


def dropout(p, device, seed=0):
    """Options, as are the next two functions' results."""
    return {"dropout_p": p, "dropout_seed": torch.tensor([seed, 0], device=device)}


def padding(lengths, device, dtype=torch.int32):
    return {"kv_lengths": torch.tensor(lengths, dtype=dtype, device=device)}


def packing(query_lengths, key_lengths, device, dtype=torch.int32, first=0):
    def offsets(lengths):
        return torch.tensor([*accumulate(lengths, initial=first)], dtype=dtype, device=device)

    return {"cu_seqlens_q": offsets(query_lengths), "cu_seqlens_k": offsets(key_lengths)}


def random_mask(queries, keys, block_size, device, *, planes=(), density=0.5, seed=0):
    """`planes` are the layout's leading axes."""
    rows, columns = (block_size, block_size) if isinstance(block_size, int) else block_size
    shape = (*planes, math.ceil(queries / rows), math.ceil(keys / columns))
    layout = torch.rand(shape, generator=torch.Generator().manual_seed(seed)) < density
    return ioattn.BlockMask(layout.to(device), block_size)


def coin_flips(shape, device, *, density=0.7, seed=0):
    """A dense mask."""
    return (torch.rand(shape, generator=torch.Generator().manual_seed(seed)) < density).to(device)


def logits(shape, device, dtype=torch.bfloat16, *, mean=0.0, seed=0):
    """A bias or sinks that require a gradient."""
    values = mean + torch.randn(shape, generator=torch.Generator().manual_seed(1000 + seed))
    return values.to(device, dtype).requires_grad_()


def slopes(shape, device, dtype=torch.float32, *, seed=0):
    """Over the range that ALiBi uses, from 1/256 to 1/4."""
    powers = torch.rand(shape, generator=torch.Generator().manual_seed(seed))
    return (2 ** (-2 - 6 * powers)).to(device, dtype)


def differentiate(attention, inputs, **learned):
    """The results of `attention(q, k, v, **learned) -> (out, lse)` and of autograd on it."""
    leaves = [tensor.detach().requires_grad_() for tensor in (*inputs[:3], *learned.values())]
    out, lse = attention(*leaves[:3], **dict(zip(learned, leaves[3:], strict=True)))
    if inputs.dlse is None:
        gradients = torch.autograd.grad(out, leaves, inputs.dout)
    else:
        gradients = torch.autograd.grad((out, lse), leaves, (inputs.dout, inputs.dlse))
    more = {f"d{name}": gradient for name, gradient in zip(learned, gradients[3:], strict=True)}
    return results_with(out.detach(), lse.detach(), *gradients[:3], **more)


def attend(q, k, v, **options):
    """The output and the LSE. With offsets, the tensors are a batch of one of packed tokens."""
    if "kv_lengths" in options:
        options = {"anchor": "end", **options}
    if "cu_seqlens_q" not in options:
        return ioattn.attention(q, k, v, return_lse=True, **options)
    packed = (tensor.squeeze(0) for tensor in (q, k, v))
    out, lse = ioattn.attention_varlen(*packed, return_lse=True, **options)
    return out[None], lse[None]


def run(inputs, **options):
    """Both passes through the public functions."""
    return differentiate(partial(attend, **options), inputs, **learned_among(options))


def nan_workspace(like, count):
    """Misaligned bytes that read as NaN in every floating-point type, and as -1 in a counter."""
    return torch.full((count + 1,), 0xFF, dtype=torch.uint8, device=like.device)[1:]


def run_into(results, inputs, options, allocate=nan_workspace):
    """Both passes through the binding, which writes to the caller's tensors."""
    q, k, v, dout, dlse = inputs
    out, lse, dq, dk, dv = results
    rest = lse.new_empty(lse.shape) if q.dtype == torch.float32 else None  # As `run` does.
    _core.forward(q, k, v, out, lse, options, allocate, rest)
    _core.backward(q, k, v, out, lse, dout, dlse, dq, dk, dv, options, allocate, rest)
    return results


@contextmanager
def poisoned_memory():
    """Fills outputs and workspace with NaN, lest a recycled buffer already hold the answer."""

    def poisoning(call, first, allocate):
        """The outputs stand from `first` up to the options, and after `allocate`."""

        def poisoned(*arguments):
            optional = arguments[allocate + 1 :]
            written = optional if call is forward else optional[1:]  # Backward reads lse_rest.
            for tensor in tree_leaves((arguments[first : allocate - 1], written)):
                if isinstance(tensor, torch.Tensor):
                    tensor.fill_(math.nan)
            call(*arguments[:allocate], nan_workspace, *optional)

        return poisoned

    forward = _core.forward
    with mock.patch.multiple(
        _core, forward=poisoning(forward, 3, 6), backward=poisoning(_core.backward, 7, 11)
    ):
        yield


def run_python(*arguments):
    """What a new interpreter prints. It can import these helpers."""
    done = subprocess.run(
        [sys.executable, *arguments], cwd=Path(__file__).parent, capture_output=True, text=True
    )
    assert done.returncode == 0, f"exit status {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done.stdout
