"""Under vmap, the slices share one call where they can without large copies, or take one each."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap

from ioattn_jax._call import Arrays, Settings, call

#: Each of these starts with the batch axis, and is small enough to be copied for every slice.
_PER_ENTRY = {"q", "k", "v", "out", "lse", "lse_rest", "dout", "kv_lengths"}
#: Each of these starts with the batch axis, or with an axis of 1 that stands for all entries.
_BROADCAST = {"mask", "bias", "block_mask", "alibi_slopes"}


def mappable_call(settings: Settings, wanted: tuple[str, ...], operands: Arrays) -> Arrays:
    """This is `call` with a rule for vmap."""
    function = custom_vmap(partial(call, settings, wanted))
    function.def_vmap(partial(_rule, settings, wanted))
    results: Arrays = function(operands)
    return results


def _rule(
    settings: Settings,
    wanted: tuple[str, ...],
    size: int,
    in_batched: list[dict[str, bool]],
    operands: Arrays,
) -> tuple[Arrays, dict[str, bool]]:
    mapped = {name: x for name, x in operands.items() if in_batched[0][name]}
    run = partial(mappable_call, settings, wanted)
    batch = operands["q"].shape[-4] if "cu_seqlens_q" not in operands else 0
    if _depends_on_entry(settings, operands):
        joined = None
    else:
        joined = _join(operands, mapped, wanted, size, batch)
    if joined is None:
        results = jax.lax.map(lambda sliced: run(operands | sliced), mapped)
    else:
        results = {name: x.reshape(size, batch, *x.shape[1:]) for name, x in run(joined).items()}
    return results, dict.fromkeys(results, True)


def _depends_on_entry(settings: Settings, operands: Arrays) -> bool:
    """Tells whether a sequence's results would change with its number in the batch."""
    traces = (value for name, value in settings if name in ("score_mod", "mask_mod"))
    if any("batch" in trace.split(";") for trace in traces):
        return True
    return "dropout_seed" in operands or "cu_seqlens_q" in operands


def _join(
    operands: Arrays, mapped: Arrays, wanted: tuple[str, ...], size: int, batch: int
) -> Arrays | None:
    """Makes the slices one batch, or returns None if an operand cannot join."""
    joined = {}
    for name, x in operands.items():
        # A gradient is needed for each slice, even if the slices share its operand.
        own = name in mapped or f"d{name}" in wanted
        slices = x if name in mapped else jnp.broadcast_to(x, (size, *x.shape))
        if name in _PER_ENTRY or (own and name in _BROADCAST and slices.shape[1] == batch):
            joined[name] = _merge_leading(slices)
        elif own or (name in _BROADCAST and x.shape[0] != 1):
            return None
        else:
            joined[name] = x
    return joined


def _merge_leading(x: Array) -> Array:
    return x.reshape(x.shape[0] * x.shape[1], *x.shape[2:])
