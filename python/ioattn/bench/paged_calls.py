"""Runs one step of a server through ioattn and through each peer."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

import ioattn
from ioattn.bench import peers
from ioattn.bench.measure import Attention
from ioattn.bench.paged import PagedBatch, RowCheck, ServingStep, ancestors
from ioattn.bench.results import CAUSAL, DENSE, UNQUANTISED, UNSHARED
from ioattn.bench.rotation import rotating
from ioattn.bench.workload import Implementation, Implementations, Workload

MOST_DRAFTS = 16  # A sequence with more queries is a prompt or a chunk.
SDPA_BACKENDS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "SDPA": SDPBackend.FLASH_ATTENTION}


def peers_of(step: ServingStep) -> list[str]:
    """Returns those that can do the step's work, or that show what its one feature is worth."""
    if step.tree:
        return [CAUSAL]
    if step.e4m3:
        return [UNQUANTISED]
    if step.shared_prefix:
        return ["FA3", UNSHARED]
    if not step.uniform:
        return ["FA3"]
    return ["FA3", DENSE] if step.queries[0] > MOST_DRAFTS else ["FA3", *SDPA_BACKENDS]


def implementations(batch: PagedBatch) -> Implementations:
    step, q = batch.step, batch.q
    check = RowCheck(batch, step.tree)

    def wrap(
        attend: Attention,
        cache: Callable[[], tuple[Tensor, Tensor]] = lambda: (batch.k, batch.v),
        check: RowCheck = check,
        itemsize: int = q.itemsize,
    ) -> Implementation:
        work = 4 * step.heads * q.shape[-1] * step.scores
        size = 2 * step.stored_keys * step.kv_heads * q.shape[-1] * itemsize
        return rotating(Workload({"q": q}, q, check, work, size), attend, cache)

    def ours(causal: bool = True, **options: Any) -> Attention:
        where = {"page_table": batch.table, "cu_seqlens_q": batch.offsets, **options}
        return partial(
            ioattn.attention_with_cache, cache_lengths=batch.lengths, causal=causal, **where
        )

    if step.tree:
        masked = ours(causal=False, draft_mask=ancestors(step.queries[0], q.device))
        return {"ioattn": wrap(masked), CAUSAL: wrap(ours(), check=RowCheck(batch))}
    if step.e4m3:
        scaled = ours(k_scale=batch.k_scale, v_scale=batch.v_scale)
        return {"ioattn": wrap(scaled, batch.quantised, itemsize=1), UNQUANTISED: wrap(ours())}
    if step.shared_prefix:
        shared = ours(shared_prefix=step.shared_prefix)
        return {"ioattn": wrap(shared), "FA3": wrap(_fa3_cascade(batch)), UNSHARED: wrap(ours())}

    found = {"ioattn": wrap(ours()), "FA3": wrap(_fa3(batch))}
    contiguous = partial(batch.gathered, slice(None))
    if DENSE in peers_of(step):
        found[DENSE] = wrap(_batched(partial(ioattn.attention, causal=True), step), contiguous)
    elif step.uniform:
        for name, backend in SDPA_BACKENDS.items():
            found[name] = wrap(_batched(_sdpa(backend, batch), step), contiguous)
    return found


def float8_implementations(batch: PagedBatch) -> Implementations:
    """Runs a step that has an 8-bit cache with 8-bit queries too."""
    q = batch.q.to(torch.float8_e4m3fn)
    batch.q = q.to(batch.q.dtype)
    widened, unquantised = implementations(batch).values()
    workload = replace(widened.workload, inputs={"q": q}, check=RowCheck(batch, float8=True))
    return {"ioattn": replace(widened, workload=workload), UNQUANTISED: unquantised}


def latent_implementations(batch: PagedBatch) -> Implementations:
    step, q, dim = batch.step, batch.q, batch.q.shape[-1]
    work = 2 * step.heads * (dim + step.latent) * step.scores
    workload = Workload({"q": q}, q, RowCheck(batch), work, step.stored_keys * dim * q.itemsize)
    values, rope, theirs = slice(step.latent), slice(step.latent, dim), _fa3(batch)

    def ours(q: Tensor, cache: Tensor) -> Tensor:
        return ioattn.attention_with_cache(
            q,
            cache,
            cache[..., values],
            batch.lengths,
            causal=True,
            page_table=batch.table,
            cu_seqlens_q=batch.offsets,
        )

    def fa3(q: Tensor, cache: Tensor) -> Tensor:
        return theirs(q[..., rope], cache[..., rope], cache[..., values], qv=q[..., values])

    calls = {"ioattn": ours, "FA3": fa3}
    return {name: rotating(workload, call, lambda: (batch.k,)) for name, call in calls.items()}


def _batched(attend: Attention, step: ServingStep) -> Attention:
    """Lets a function without packing take the queries of a uniform step."""
    return lambda q, k, v: attend(q.view(len(step.queries), -1, *q.shape[-2:]), k, v)


def _sdpa(backend: SDPBackend, batch: PagedBatch) -> Attention:
    """SDPA's own causal mask starts at the first key, so drafts need theirs as a bias."""
    queries, bias = batch.step.queries[0], None
    if queries > 1:
        bias = peers.as_bias(batch.visible(0, range(queries)), batch.q.dtype)[None, None]
    return partial(peers.sdpa, backend, attn_mask=bias, enable_gqa=True)


def _fa3(batch: PagedBatch) -> Attention:
    return partial(
        _fa3_with_cache,
        cache_seqlens=batch.lengths,
        page_table=batch.table,
        cu_seqlens_q=batch.offsets,
        max_seqlen_q=max(batch.step.queries) if batch.step.packed else None,
        causal=True,
    )


def _fa3_cascade(batch: PagedBatch) -> Attention:
    """All queries attend to the prefix as one sequence, and then each to its own keys. The merge is
    ioattn's, which takes one kernel where FA3's would need the parts stacked in float32 first."""
    prefix, pages = batch.step.shared_prefix, batch.step.shared_prefix // batch.step.page
    part = partial(_fa3_with_cache, return_softmax_lse=True)
    first = partial(
        part,
        cache_seqlens=torch.full_like(batch.lengths[:1], prefix),
        page_table=batch.table[:1, :pages].contiguous(),
    )
    second = partial(
        part,
        cache_seqlens=batch.lengths - prefix,
        page_table=batch.table[:, pages:].contiguous(),
        causal=True,
    )

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        shared_out, shared_lse, *_ = first(q.flatten(0, 1)[None], k, v)
        own_out, own_lse, *_ = second(q, k, v)
        shared_lse = shared_lse[0].unflatten(1, q.shape[:2]).transpose(0, 1)
        return ioattn.merge([shared_out.view_as(q), own_out], [shared_lse, own_lse])[0]

    return attend


def _fa3_with_cache(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    """FA3 chooses its own splits, and whether to pack a group's heads into a tile."""
    return peers.load_fa3().flash_attn_with_kvcache(q, k, v, num_splits=0, pack_gqa=None, **options)
