"""ioattn.warmup and ioattn.forbid_compiles."""

from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.types import Device

from ioattn._native import _core
from ioattn._ops.arguments import flag, integer, wrong_type
from ioattn._ops.options import CAPTURED, MaskMod, ScoreMod, parse
from ioattn.transformers._config import dtype_of, layers_of

_T = TypeVar("_T")
_SWITCHES = (
    *("window", "mask", "block_mask", "alibi", "softcap", "sinks", "dropout", "allow_tf32"),
    *("training", "deterministic", "unaligned", "return_max", "fp8_inputs", "allow_fp8"),
)


class WarmupCounts(NamedTuple):
    """What a warm-up did. Kernels that were neither compiled nor read were loaded already.

    A kernel that layers of different head dims share counts in `kernels` once for each.
    """

    kernels: int
    compiled: int
    from_disk: int


def warmup(
    config: object = None,
    *,
    device: Device = None,
    dtype: torch.dtype | None = None,
    dim: int | None = None,
    v_dim: int | None = None,
    cache_dtype: torch.dtype | None = None,
    window: bool | None = None,
    mask: bool | None = None,
    block_mask: bool = False,
    bias: torch.dtype | None = None,
    alibi: bool | None = None,
    softcap: bool | None = None,
    sinks: bool | None = None,
    dropout: bool | None = None,
    allow_tf32: bool = False,
    training: bool = False,
    deterministic: bool | None = None,
    unaligned: bool = False,
    return_max: bool = False,
    fp8_inputs: bool = False,
    allow_fp8: bool = False,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
) -> WarmupCounts:
    """Compiles and loads every GPU kernel that a model can reach, so that no later call stalls.

    An option that is on here may be on or off in any call, so each about doubles the kernels. All
    else is free: the batch, heads and lengths, packing, paging, rotary embedding, the anchor,
    causal, the LSE and the options' values. The kernels of `merge` and `BlockMask` are included. It
    compiles on several threads, even under `forbid_compiles`.

    Args:
        config: A transformers config, as an object or a dict. transformers builds its model
            without weights, and each kind of layer gives dim, v_dim, window, mask, bias, softcap,
            sinks and, in training, dropout and the mask_mod that keeps one row's samples apart
            under torch.compile, where those are left at None. It also gives dtype.
            Without a model_type, its fields, or those of its text_config, describe one layer: dtype
            or torch_dtype; head_dim, or the width and the heads; qk_nope_head_dim, qk_rope_head_dim
            and v_head_dim; sliding_window and use_sliding_window; attn_logit_softcapping; alibi;
            and attention_dropout or attn_pdrop.
        device: By default the current GPU, if PyTorch has one. The CPU has nothing to compile.
        dtype: That of q.
        dim: The head dim.
        v_dim: By default, dim.
        cache_dtype: torch.float8_e4m3fn for an 8-bit cache. Caches of dtype are always served.
        window: Whether a window may have a left bound.
        bias: The dtype of the bias, if there is one.
        training: Whether there are backward passes.
        deterministic: By default, torch.are_deterministic_algorithms_enabled().
        unaligned: Whether keys or values, in a cache or under few queries, may have columns that
            are not adjacent or rows that do not start on 16 bytes. Contiguous ones never need it.
        fp8_inputs: Whether q, k and v may be float8_e4m3fn. dtype is then that of the output.
        score_mod: A function like the model's. Its numbers, and its tensors' extents and values,
            are free. In training, those of its tensors that require a gradient get one.
        mask_mod: Likewise. With block_mask, it also serves create_block_mask and flex_attention.

    Raises:
        TypeError, ValueError: For a bad or missing argument, which the message names.
    """
    given = {
        "dtype": dtype,
        "dim": dim,
        "v_dim": v_dim,
        "cache_dtype": cache_dtype,
        "window": window,
        "mask": mask,
        "block_mask": block_mask,
        "bias": bias,
        "alibi": alibi,
        "softcap": softcap,
        "sinks": sinks,
        "dropout": dropout,
        "allow_tf32": allow_tf32,
        "training": training,
        "deterministic": deterministic,
        "unaligned": unaligned,
        "return_max": return_max,
        "fp8_inputs": fp8_inputs,
        "allow_fp8": allow_fp8,
        "score_mod": score_mod,
        "mask_mod": mask_mod,
    }
    counts = [_warm(device, **keywords) for keywords in keywords_by_layer(config, given, device)]
    return WarmupCounts(*map(sum, zip(*counts, strict=True)))


def keywords_by_layer(
    config: object, given: dict[str, Any], device: Device
) -> list[dict[str, Any]]:
    """For each kind of layer, `given` with what the config says in the place of each None."""
    layers, result = layers_of(config), []
    in_one_row = None
    given = {name: value for name, value in given.items() if value is not None}
    dtype = _required("dtype", given["dtype"] if "dtype" in given else dtype_of(config), config)
    for layer in layers:
        dim = _required("dim", given.get("dim", layer.dim), config)
        stated = {
            "dtype": dtype,
            **layer._asdict(),
            "v_dim": dim if layer.v_dim in (None, layer.dim) else layer.v_dim,
            "bias": dtype if layer.bias else None,
            "dropout": layer.dropout and bool(given.get("training")),
            "deterministic": torch.are_deterministic_algorithms_enabled(),
        }
        if stated.pop("packs") and given.get("training"):
            stated["mask_mod"] = in_one_row = in_one_row or _packed_row_function(device)
        if (keywords := stated | given) not in result:
            result.append(keywords)
    return result


def _packed_row_function(device: Device) -> MaskMod:
    """The mask_mod by which compiled training keeps the samples of one row apart."""
    from ioattn.transformers._packing import same_sequence_function

    gpu = _gpu_index(device)
    starts = torch.ones(1, 2, dtype=torch.bool, device="cpu" if gpu is None else gpu)
    return same_sequence_function(starts)


def _warm(
    device: Device,
    *,
    dtype: object,
    dim: object,
    v_dim: object,
    bias: object,
    cache_dtype: object = None,
    **options: object,
) -> tuple[int, int, int]:
    gpu = _gpu_index(device)
    functions: Any = {}
    if given := {name: options[name] for name in CAPTURED if name in options}:
        functions = parse(torch.empty(0, device="cpu" if gpu is None else gpu), given)
    captured = [functions[name] for name in CAPTURED["score_mod"] if name in functions]
    return _core.warmup(
        gpu,
        _like("dtype", dtype),
        _head_dim("dim", dim),
        _head_dim("v_dim", v_dim),
        None if cache_dtype is None else _like("cache_dtype", cache_dtype),
        None if bias is None else _like("bias", bias),
        **{name: flag(name, options.get(name, False)) for name in _SWITCHES},
        functions=functions,
        learned=[tensor.requires_grad for tensor in captured],
    )


def forbid_compiles(forbid: bool = True) -> None:
    """Makes a call raise RuntimeError if its kernel is neither loaded nor in the disk cache.

    It holds for all threads. Until it is called, IOATTN_NO_COMPILE=1 in the environment forbids.
    forbid_compiles(False) allows compiles even then.
    """
    _core.forbid_compiles(flag("forbid", forbid))


def _required(name: str, value: _T | None, config: object) -> _T:
    if value is None:
        source = "pass it, or a config" if config is None else "the config has none, so pass it"
        raise ValueError(f"{name} is missing; {source}")
    return value


def _head_dim(name: str, value: object) -> int:
    dim = integer(name, value, "an integer")
    if abs(dim) >= 2**31:  # The library judges all that it can be given.
        raise ValueError(f"{name} is {dim}; no head is that wide")
    return dim


def _like(name: str, dtype: object) -> Tensor:
    if not isinstance(dtype, torch.dtype):
        wrong_type(name, dtype, "a torch.dtype")
    return torch.empty(1, dtype=dtype, device="cpu")


def _gpu_index(device: Device) -> int | None:
    """None stands for the CPU."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"device is {device}; it must be the CPU or a CUDA device")
    if device.type == "cpu":
        return None
    if device.index is None and torch.cuda.is_available():
        return torch.cuda.current_device()
    return device.index or 0
