"""Describes one step of a server, draws its queries and its paged cache, and checks its output."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from ioattn.bench import peers
from ioattn.bench.check import allowed_errors, apply_float8_rule, apply_rule, require_finite, sample
from ioattn.bench.measure import Tensors

HEADS, KV_HEADS, PAGE = 32, 8, 16
SAMPLED_SEQUENCES = 6
SAMPLED_QUERIES = 16  # Each sampled sequence gives at most this many.


@dataclass(frozen=True)
class ServingStep:
    """A sequence's keys include those of its queries, which are in the cache already."""

    label: str
    queries: Sequence[int]
    keys: Sequence[int]
    heads: int = HEADS
    kv_heads: int = KV_HEADS
    page: int = PAGE
    packed: bool = (
        False  #: The queries come with cu_seqlens_q, as they must if their counts differ.
    )
    tree: bool = False  #: The queries are drafts in a binary tree, and see only their ancestors.
    shared_prefix: int = 0  #: It is a whole number of pages.
    e4m3: bool = False
    latent: int = 0  #: If given, the values are the keys' first so many channels.

    @property
    def uniform(self) -> bool:
        return len(set(self.queries)) == len(set(self.keys)) == 1

    @property
    def scores(self) -> int:
        """Counts the scores that one head sees under a causal mask."""
        return sum(n * k - n * (n - 1) // 2 for n, k in zip(self.queries, self.keys, strict=True))

    @property
    def stored_keys(self) -> int:
        return sum(self.keys) - (len(self.keys) - 1) * self.shared_prefix


class PagedBatch:
    """Holds a step's tensors. k and v have q's dtype even if the step has an 8-bit cache, and then
    hold exactly what that cache stands for."""

    def __init__(self, step: ServingStep, dim: int, dtype: torch.dtype, device: torch.device):
        self.step = step
        table, pages = _shuffled_table(step)
        self.table = table.to(device)
        self.lengths = torch.tensor(step.keys, dtype=torch.int32, device=device)
        self.offsets = peers.offsets(step.queries, device) if step.packed else None
        generator = torch.Generator(device).manual_seed(0)
        draw = partial(torch.randn, dtype=dtype, device=device, generator=generator)
        tokens = (sum(step.queries),) if step.packed else (len(step.queries), step.queries[0])
        self.q = draw((*tokens, step.heads, dim))
        self.k = draw((pages, step.page, step.kv_heads, dim))
        self.v = self.k[..., : step.latent] if step.latent else draw(self.k.shape)
        # With powers of two, the values that an 8-bit cache stands for are exact in any dtype.
        powers = [2.0 ** -(3 + head % 3) for head in range(step.kv_heads)]
        self.k_scale = torch.tensor(powers, dtype=torch.float32, device=device)
        self.v_scale = self.k_scale.roll(1)
        if step.e4m3:
            k8, v8 = self.quantised()
            self.k = k8.to(dtype) * self.k_scale.to(dtype)[:, None]
            self.v = v8.to(dtype) * self.v_scale.to(dtype)[:, None]

    def quantised(self) -> tuple[Tensor, Tensor]:
        k = self.k / self.k_scale.to(self.k.dtype)[:, None]
        v = self.v / self.v_scale.to(self.v.dtype)[:, None]
        return k.to(torch.float8_e4m3fn), v.to(torch.float8_e4m3fn)

    def gathered(self, sequences: slice) -> tuple[Tensor, Tensor]:
        """Returns contiguous copies of these sequences' keys and values. They must be as long."""
        keys = self.step.keys[sequences.start or 0]
        pages = self.table[sequences, : math.ceil(keys / self.step.page)]
        k, v = (cache[pages].flatten(1, 2)[:, :keys].contiguous() for cache in (self.k, self.v))
        return k, v

    def visible(self, sequence: int, rows: Sequence[int], tree: bool = False) -> Tensor:
        """Returns the mask of these queries of a sequence, over all its keys."""
        queries, keys = self.step.queries[sequence], self.step.keys[sequence]
        row = torch.tensor(rows, device=self.q.device)
        mask = torch.arange(keys, device=self.q.device) <= row[:, None] + keys - queries
        if tree:
            mask[:, -queries:] = ancestors(queries, self.q.device)[row]
        return mask


def ancestors(drafts: int, device: torch.device) -> Tensor:
    """Returns the mask of a binary tree, in which draft n is the parent of 2n + 1 and 2n + 2."""
    mask = torch.eye(drafts, dtype=torch.bool)
    for draft in range(1, drafts):
        mask[draft] |= mask[(draft - 1) // 2]
    return mask.to(device)


def _shuffled_table(step: ServingStep) -> tuple[Tensor, int]:
    """Returns the page table, and the number of pages."""
    counts = torch.tensor([math.ceil(keys / step.page) for keys in step.keys])
    shared = step.shared_prefix // step.page
    columns = torch.arange(int(counts.max()))
    own = (columns >= shared) & (columns < counts[:, None])
    pages = shared + int(own.sum())
    order = torch.randperm(pages, dtype=torch.int32, generator=torch.Generator().manual_seed(0))
    table = torch.zeros(own.shape, dtype=torch.int32)
    table[:, :shared], table[own] = order[:shared], order[shared:]
    return table, pages


class RowCheck:
    """Holds some queries of some sequences, with all their heads, to the accuracy rule. The other
    rows need only be finite."""

    def __init__(self, batch: PagedBatch, tree: bool = False, float8: bool = False) -> None:
        self.batch, self.tree, self.float8 = batch, tree, float8
        queries = batch.step.queries
        sequences = {*sample(len(queries), SAMPLED_SEQUENCES), queries.index(max(queries))}
        self.rows = {n: sample(queries[n], SAMPLED_QUERIES) for n in sorted(sequences)}

    def __call__(self, results: Tensors) -> dict[str, float]:
        require_finite(results)
        exact, unfused = self._references
        found = torch.cat([self._select(results["out"], n) for n in self.rows])
        if self.float8:
            return apply_float8_rule(found, exact)
        # A row over few keys is far larger than one over many, and would hide the latter's faults.
        size = exact.square().mean((1, 2), keepdim=True).sqrt()
        scaled = {"out": exact / size}
        allowed = allowed_errors({"out": unfused / size}, scaled, self.batch.q.dtype)
        return apply_rule({"out": found / size}, scaled, allowed)

    @cached_property
    def _references(self) -> list[Tensor]:
        dtypes = torch.float64, self.batch.q.dtype
        return [torch.cat([self._evaluate(n, dtype) for n in self.rows]) for dtype in dtypes]

    def _select(self, tokens: Tensor, sequence: int) -> Tensor:
        first = sum(self.batch.step.queries[:sequence])
        return tokens.flatten(0, -3)[[first + row for row in self.rows[sequence]]]

    def _evaluate(self, sequence: int, dtype: torch.dtype) -> Tensor:
        """The KV heads form the batch, and the query heads that share one count as its queries."""
        step, rows = self.batch.step, self.rows[sequence]
        group = step.heads // step.kv_heads
        q = self._select(self.batch.q, sequence).view(len(rows), step.kv_heads, group, -1)
        q = q.transpose(0, 1).flatten(1, 2)[:, :, None]
        k, v = (x.transpose(0, 2) for x in self.batch.gathered(slice(sequence, sequence + 1)))
        visible = self.batch.visible(sequence, rows, self.tree).repeat_interleave(group, 0)
        bias = torch.where(visible, 0, -math.inf).to(dtype)
        out = peers.unfused(q.to(dtype), k.to(dtype), v.to(dtype), bias=bias)
        return out.reshape(step.kv_heads, len(rows), group, -1).transpose(0, 1).flatten(1, 2)
