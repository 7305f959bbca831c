"""Times boolean masks: packed causal documents beside SDPA, and padding beside `kv_lengths`."""

import random
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

import ioattn
from ioattn.bench import peers
from ioattn.bench.results import FASTEST, KV_LENGTHS, Case
from ioattn.bench.suites import Grid, Selection, Suite
from ioattn.bench.workload import Implementation, Implementations, Problem, Workload

SHORTEST_DOCUMENT = 16
MATH_HEADS = 4  # SDPA's math back end stores every score in fp32, several times over.
GPU_PEERS = ("cuDNN", "efficient", "math", KV_LENGTHS)
GRIDS = {
    "cuda": Grid(16384, 2048, (64, 128), (8192,), torch.bfloat16, GPU_PEERS),
    "cpu": Grid(2048, 128, (64, 128), (1024,), torch.float32, ("SDPA", "math", KV_LENGTHS)),
}
PADDED_LENGTHS = {"cuda": (512, 16384), "cpu": (128, 1024)}


def suite(selection: Selection) -> Suite:
    selection.refuse_shorter("mask", 2 * SHORTEST_DOCUMENT)
    grid, device = selection.grid(GRIDS), selection.device
    lengths = {
        "documents": grid.lengths if "causal" in selection.masks else (),
        "padding": (selection.lengths or PADDED_LENGTHS[device.type])
        if "none" in selection.masks
        else (),
    }

    def build(case: Case) -> Implementations:
        return (padding if case["mask"] == "padding" else documents)(grid.problem_of(case))

    notes = [_describe_documents(*grid.problem(n, 1)[:2]) for n in lengths["documents"]]
    if notes:
        notes.append(
            "SDPA gets the documents' mask in additive form, made beforehand. Its math back end "
            f"runs at most {MATH_HEADS} heads."
        )
    if lengths["padding"]:
        notes.append("With padding, each sequence keeps from half to all of its keys.")
    return Suite(
        title=grid.title("Boolean masks"),
        cases=[
            {"mask": kind, "head dim": dim, "length": length}
            for kind in lengths
            for dim in grid.dims
            for length in lengths[kind]
        ],
        peers=grid.peers,
        build=build,
        versus=(FASTEST, KV_LENGTHS),
        has_peer=lambda peer, case: (peer == KV_LENGTHS) == (case["mask"] == "padding"),
        notes=notes,
    )


def document_lengths(batch: int, length: int) -> list[list[int]]:
    """Draws each sequence's documents uniformly, up to half its length. The last is cut to fit."""
    draw = random.Random(0)
    sequences: list[list[int]] = [[] for _ in range(batch)]
    for sizes in sequences:
        while room := length - sum(sizes):
            sizes.append(min(room, draw.randint(SHORTEST_DOCUMENT, length // 2)))
    return sequences


def documents(problem: Problem) -> Implementations:
    """Nobody is told that the (batch, 1, length, length) mask is causal."""
    batch, length, heads, _, _, device = problem
    owners = [torch.repeat_interleave(torch.tensor(s)) for s in document_lengths(batch, length)]
    owner = torch.stack(owners).to(device)
    mask = (owner[:, None, :, None] == owner[:, None, None, :]).tril_()
    workload = _masked_workload(problem, mask)
    narrow = _masked_workload(problem._replace(heads=min(heads, MATH_HEADS)), mask)

    return {
        "ioattn": workload.run_by(ioattn.attention, mask=mask),
        "cuDNN": _sdpa(workload, mask, SDPBackend.CUDNN_ATTENTION),
        "efficient": _sdpa(workload, mask, SDPBackend.EFFICIENT_ATTENTION),
        "SDPA": _sdpa(workload, mask, SDPBackend.FLASH_ATTENTION),
        "math": _sdpa(narrow, mask, SDPBackend.MATH),
    }


def padding(problem: Problem) -> Implementations:
    batch, length, _, _, _, device = problem
    draw = random.Random(0)
    counts = [draw.randint(length // 2, length) for _ in range(batch)]
    kv_lengths = torch.tensor(counts, dtype=torch.int32, device=device)
    mask = torch.arange(length, device=device) < kv_lengths.view(-1, 1, 1, 1)
    workload = _masked_workload(problem, mask)
    return {
        "ioattn": workload.run_by(ioattn.attention, mask=mask),
        KV_LENGTHS: workload.run_by(ioattn.attention, kv_lengths=kv_lengths, anchor="end"),
        "cuDNN": _sdpa(workload, mask, SDPBackend.CUDNN_ATTENTION),
        "efficient": _sdpa(workload, mask, SDPBackend.EFFICIENT_ATTENTION),
        "SDPA": _sdpa(workload, mask, SDPBackend.FLASH_ATTENTION),
        "FA2": workload.run_by(peers.padded_fa2(counts, length, device)),
    }


def _sdpa(workload: Workload, mask: Tensor, backend: SDPBackend) -> Implementation:
    """Given the boolean mask, SDPA would convert it in every call."""
    dtype = workload.grad.dtype
    return workload.run_by(
        partial(peers.sdpa, backend), lambda: {"attn_mask": peers.as_bias(mask, dtype)}
    )


def _masked_workload(problem: Problem, mask: Tensor) -> Workload:
    """All heads share the mask, which has no empty row."""
    square = mask.expand(problem.batch, 1, problem.length, problem.length)
    return problem.workload(
        int(mask.count_nonzero()) * problem.length // mask.shape[2],
        bias=lambda chunk: peers.as_bias(square[chunk.batch, :, chunk.rows], problem.dtype),
    )


def _describe_documents(batch: int, length: int) -> str:
    sequences = document_lengths(batch, length)
    visible = sum(size * (size + 1) // 2 for sizes in sequences for size in sizes)
    listed = "; ".join(" + ".join(map(str, sizes)) for sizes in sequences[:4])
    more = f"; and {batch - 4} more sequences" if batch > 4 else ""
    share = visible / (batch * length**2)
    return (
        f"Causal documents at length {length}: {listed}{more}. {share:.1%} of scores are visible."
    )
