from collections.abc import Callable, Mapping
from enum import Enum
from typing import TypeAlias, final

from torch import Tensor

__version__: str
MAX_HEAD_DIM: int
MAX_OPERATIONS: int
MAX_TENSORS: int

# Given a tensor and a count, returns that many contiguous bytes on the tensor's device.
_Allocate: TypeAlias = Callable[[Tensor, int], Tensor | None]

# It is described by ioattn._ops.options.Options.
_Options: TypeAlias = Mapping[str, object]

# The tangents of q, k, v, the bias, the sinks, the output and the LSE.
_Tangents: TypeAlias = tuple[Tensor | None, ...]

def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor | None,
    options: _Options,
    allocate: _Allocate,
    lse_rest: Tensor | None = None,
    max_scores: Tensor | None = None,
) -> None: ...
def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    dlse: Tensor | None,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
    options: _Options,
    allocate: _Allocate,
    lse_rest: Tensor | None = None,
    dbias: Tensor | None = None,
    dsinks: Tensor | None = None,
    dcaptured: tuple[Tensor | None, ...] = (),
    along: _Tangents | None = None,
) -> None: ...
def tangent(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    lse_rest: Tensor | None,
    along: _Tangents,
    then_along: _Tangents | None,
    out_tangent: Tensor,
    lse_tangent: Tensor,
    options: _Options,
    allocate: _Allocate,
) -> None: ...
def forward_with_cache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_lengths: Tensor,
    out: Tensor,
    lse: Tensor | None,
    options: _Options,
    allocate: _Allocate,
    new_k: Tensor | None = None,
    new_v: Tensor | None = None,
    page_table: Tensor | None = None,
    cache_rows: Tensor | None = None,
    cache_starts: Tensor | None = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    interleaved: bool = False,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    same_query_position: bool = False,
    draft_mask: Tensor | None = None,
    shared_prefix: int = 0,
    shared_prefix_tensor: Tensor | None = None,
    q_scale: Tensor | None = None,
    max_scores: Tensor | None = None,
) -> None: ...
def merge(
    outs: tuple[Tensor, ...],
    lses: tuple[Tensor, ...],
    out: Tensor,
    lse: Tensor,
    allocate: _Allocate,
) -> None: ...
def merge_backward(
    outs: tuple[Tensor, ...],
    lses: tuple[Tensor, ...],
    dout: Tensor,
    dlse: Tensor | None,
    douts: tuple[Tensor, ...],
    dlses: tuple[Tensor, ...],
    allocate: _Allocate,
) -> None: ...
def attention_weights(
    q: Tensor, k: Tensor, weights: Tensor, options: _Options, allocate: _Allocate
) -> None: ...
def dropout_mask(mask: Tensor, options: _Options) -> None: ...
def prepare(
    blocks: Tensor, block_size: tuple[int, int], allocate: Callable[[Tensor, int], Tensor]
) -> Tensor: ...
def classify_blocks(
    any: Tensor,
    all: Tensor,
    lengths: tuple[int, int],
    block_size: tuple[int, int],
    options: _Options,
    allocate: _Allocate,
) -> None: ...

class Storage(Enum):
    dense = 0
    sparse = 1

@final
class Pattern:
    rows: int
    columns: int
    visible: int
    data: bytes

def butterfly(length: int, block_size: int, storage: Storage) -> Pattern: ...
def strided(length: int, block_size: int, stride: int | None, storage: Storage) -> Pattern: ...
def sliding_window(
    length: int,
    block_size: int,
    left: int,
    right: int,
    global_tokens: int,
    key_length: int | None,
    storage: Storage,
) -> Pattern: ...
def bigbird(
    length: int,
    block_size: int,
    window_blocks: int,
    global_blocks: int,
    random_blocks: int,
    seed: int,
    storage: Storage,
) -> Pattern: ...

@final
class GpuInfo:
    name: str
    architecture: int
    multiprocessors: int
    memory_bytes: int
    backend: str

@final
class SystemInfo:
    version: str
    cpu_backend: str
    cpu_threads: int
    gpus: list[GpuInfo]
    driver_version: str
    driver_problem: str
    compiler_version: str
    compiler_path: str
    compiler_problem: str
    cache_directory: str
    cache_entries: int
    cache_bytes: int
    kernels_compiled: int
    kernels_from_disk: int

def system_info() -> SystemInfo: ...
def add_compiler_directory(directory: str) -> None: ...
def cpu_peak_flops(like: Tensor) -> float: ...
def warmup(
    gpu: int | None,
    dtype: Tensor,
    dim: int,
    v_dim: int,
    cache_dtype: Tensor | None,
    bias: Tensor | None,
    window: bool,
    mask: bool,
    block_mask: bool,
    alibi: bool,
    softcap: bool,
    sinks: bool,
    dropout: bool,
    allow_tf32: bool,
    training: bool,
    deterministic: bool,
    unaligned: bool,
    return_max: bool,
    fp8_inputs: bool,
    allow_fp8: bool,
    functions: Mapping[str, object],
    learned: list[bool],
) -> tuple[int, int, int]: ...
def forbid_compiles(forbid: bool) -> None: ...
def draw_listops(
    seed: int, shortest: int, tokens: Tensor, lengths: Tensor, values: Tensor
) -> None: ...
def draw_pathfinder(
    seed: int,
    first: int,
    style: object,
    pixels: Tensor,
    marks: Tensor,
    markers: Tensor,
    labels: Tensor,
) -> None: ...
