"""Times one step of decoding: a query for each sequence, on contiguous, paged and 8-bit caches."""

import math
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

import ioattn
from ioattn.bench import peers
from ioattn.bench.check import DecodeCheck
from ioattn.bench.errors import UsageError
from ioattn.bench.measure import Attention, Timing
from ioattn.bench.results import CONTIGUOUS, US, Case
from ioattn.bench.rotation import ROTATION, rotating
from ioattn.bench.suites import Grid, Selection, Suite
from ioattn.bench.workload import Implementation, Implementations, Problem, Workload

GROUP = 4  # This many query heads share a KV head.
PAGE = 16
CALLS = 24  # A round has this many. Among a few short calls, the events' own cost would show.
GPU_PEERS = ("cuDNN", "FA2", CONTIGUOUS)
GRIDS = {
    "cuda": Grid(131072, 8, (128,), (), torch.bfloat16, GPU_PEERS, fixed_heads=True),
    "cpu": Grid(4096, 8, (128,), (), torch.float32, ("SDPA", CONTIGUOUS), fixed_heads=True),
}
#: Each size is (batch, keys). --lengths replaces them.
SIZES = {
    "cuda": ((1, 4096), (1, 131072), (16, 8192), (128, 2048)),
    "cpu": ((1, 4096), (16, 256)),
}
#: These peers run beside each kind of ioattn's cache.
PEERS_BY_CACHE = {
    "contiguous": ("cuDNN", "FA2", "SDPA"),
    "paged": ("cuDNN", "SDPA", CONTIGUOUS),
    "e4m3": ("cuDNN", "SDPA", CONTIGUOUS),
    "none": ("cuDNN", "SDPA"),
}
NOTES = (
    f"A paged cache has shuffled pages of {PAGE}; with none, ioattn.attention reads the keys. "
    "Every peer reads a contiguous cache in the queries' dtype, and the peer called "
    f"{CONTIGUOUS} is ioattn itself.",
    "GB/s counts the bytes of the cache that ioattn reads.",
)


def suite(selection: Selection) -> Suite:
    selection.refuse_causal("decode")
    if set(selection.passes or ()) - {"forward"}:
        raise UsageError("--passes: the decode suite has only a forward pass")
    grid, device = selection.grid(GRIDS), selection.device
    sizes = [grid.problem(keys, 1)[:2] for keys in grid.lengths] or SIZES[device.type]
    labelled = {f"{batch} x {keys}": (batch, keys) for batch, keys in sizes}

    def build(case: Case) -> Implementations:
        shape = *labelled[str(case["batch x keys"])], grid.width, int(case["head dim"])
        return implementations(Problem(*shape, grid.dtype, device), str(case["cache"]))

    return Suite(
        title=f"Decoding in {grid.dtype_name}: one query, "
        f"{GROUP * grid.width} query heads on {grid.width} KV heads",
        cases=[
            {"head dim": dim, "cache": cache, "batch x keys": size}
            for dim in grid.dims
            for cache in PEERS_BY_CACHE
            for size in labelled
        ],
        peers=grid.peers,
        build=build,
        passes=["forward"],
        versus=(GRIDS[device.type].peers[0], CONTIGUOUS),
        time_unit=US,
        timing=Timing(CALLS),
        has_peer=lambda peer, case: peer in PEERS_BY_CACHE[str(case["cache"])],
        notes=[*NOTES, ROTATION] if device.type == "cuda" else NOTES,
    )


def implementations(problem: Problem, cache: str) -> Implementations:
    """`problem` has the shape of a contiguous cache, which is full."""
    batch, keys, kv_heads, dim, dtype, device = problem
    generator = torch.Generator(device).manual_seed(0)
    draw = partial(torch.randn, dtype=dtype, device=device, generator=generator)
    q, k, v = draw((batch, 1, GROUP * kv_heads, dim)), draw(problem[:4]), draw(problem[:4])
    lengths = torch.full((batch,), keys, dtype=torch.int32, device=device)
    check = DecodeCheck(q, k, v)

    def wrap(attend: Attention, k: Tensor = k, v: Tensor = v) -> Implementation:
        return _rotating(attend, q, k, v, check, keys)

    cached = partial(ioattn.attention_with_cache, cache_lengths=lengths)
    flash = partial(peers.sdpa, SDPBackend.FLASH_ATTENTION, enable_gqa=True)
    baselines: dict[str, Attention] = {
        "cuDNN": partial(peers.sdpa, SDPBackend.CUDNN_ATTENTION, enable_gqa=True),
        "FA2": flash,
        "SDPA": flash,
        CONTIGUOUS: cached,
    }
    if cache == "paged":
        order = torch.randperm(batch * math.ceil(keys / PAGE), device=device, generator=generator)
        table = order.view(batch, -1).int()
        ours = wrap(partial(cached, page_table=table), _pages(k, order), _pages(v, order))
    elif cache == "e4m3":
        # With powers of two, the values that the cache stands for are exact in any dtype.
        powers = [2.0 ** -(3 + head % 3) for head in range(kv_heads)]
        k_scale = torch.tensor(powers, dtype=torch.float32, device=device)
        v_scale = k_scale.roll(1)
        (k8, k_meant), (v8, v_meant) = _quantise(k, k_scale), _quantise(v, v_scale)
        scaled = partial(cached, k_scale=k_scale, v_scale=v_scale)
        ours = _rotating(scaled, q, k8, v8, DecodeCheck(q, k_meant, v_meant), keys)
    else:
        ours = wrap(cached if cache == "contiguous" else ioattn.attention)
    return {"ioattn": ours} | {name: wrap(attend) for name, attend in baselines.items()}


def _rotating(
    attend: Attention, q: Tensor, k: Tensor, v: Tensor, check: DecodeCheck, keys: int
) -> Implementation:
    size = 2 * len(q) * keys * k[0, 0].nbytes
    return rotating(
        Workload({"q": q}, q, check, 4 * q.numel() * keys, size), attend, lambda: (k, v)
    )


def _pages(cache: Tensor, order: Tensor) -> Tensor:
    """The cache's nth page lies at order[n]."""
    padded = torch.nn.functional.pad(cache, (0, 0, 0, 0, 0, -cache.shape[1] % PAGE))
    return padded.view(-1, PAGE, *cache.shape[2:])[order.argsort()]


def _quantise(cache: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Returns what is stored, and what that stands for."""
    scale = scale.to(cache.dtype).unsqueeze(1)
    stored = (cache / scale).to(torch.float8_e4m3fn)
    return stored, stored.to(cache.dtype) * scale
