"""Times ioattn beside jax.nn.dot_product_attention: `python -m ioattn_jax.bench`.

The grid is that of `ioattn bench`, and so is the method as far as JAX allows. The peer is the cuDNN
implementation on a GPU, and XLA's on the CPU. A ratio is ioattn's speed over the peer's.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array

from ioattn_jax import dot_product_attention

#: Each pass takes these multiples of the forward pass's operations.
PASSES = {"forward": 1.0, "backward": 2.5}
#: A GPU idles this long before each run, as in `ioattn bench`, and so keeps its boost clock.
REST_SECONDS = 0.005


@dataclass(frozen=True)
class Grid:
    tokens: int  #: This is batch * length.
    width: int  #: This is heads * dim.
    dims: tuple[int, ...]
    lengths: tuple[int, ...]
    dtype: str
    peer: Literal["cudnn", "xla"]
    tolerance: float  #: Results may differ by this share of their largest element.


GRIDS = {
    "gpu": Grid(16384, 2048, (64, 128, 256), (512, 1024, 4096, 16384), "bfloat16", "cudnn", 3e-2),
    "cpu": Grid(4096, 256, (64, 128), (512, 1024, 2048, 4096), "float32", "xla", 1e-4),
}


class Pass:
    """One pass of one implementation, which a compiled program makes once or many times."""

    def __init__(self, name: str, attend: Callable[..., Array], inputs: Sequence[Array]) -> None:
        *qkv, dout = inputs
        self.arguments: Sequence[Any] = qkv
        function = attend
        if name == "backward":
            self.arguments = jax.vjp(jax.jit(attend), *qkv)[1], dout
            function = _pull_back
        # Each call has parameters of its own, so XLA cannot tell that the calls are equal.
        self.program = jax.jit(lambda calls: [function(*arguments) for arguments in calls])

    def run(self, calls: int = 1) -> Any:
        return jax.block_until_ready(self.program([self.arguments] * calls))

    def seconds(self, calls: int) -> float:
        """Times one of `calls` further calls. The difference cancels the cost of the dispatch."""
        return (self._wall_time(1 + calls) - self._wall_time(1)) / calls

    def _wall_time(self, calls: int) -> float:
        time.sleep(REST_SECONDS)
        began = time.perf_counter()
        results = self.run(calls)
        ended = time.perf_counter()
        del results
        return ended - began


def _pull_back(pull: Callable[[Array], Any], dout: Array) -> Any:
    return pull(dout)


def _check(ours: Pass, theirs: Pass, tolerance: float) -> None:
    for x, y in zip(*(jax.tree.leaves(p.run()) for p in (ours, theirs)), strict=True):
        error = jnp.abs(x.astype("float32") - y).max() / jnp.abs(y).max()
        if not error <= tolerance:
            raise SystemExit(f"the results differ by {float(error):.1e} of their largest element")


def measure(
    grid: Grid, name: str, shape: tuple[int, ...], causal: bool, rounds: int
) -> list[float]:
    """Returns the seconds of ioattn's pass, and then the peer's unless it refuses the call."""
    inputs = [jax.random.normal(jax.random.key(seed), shape, grid.dtype) for seed in range(4)]
    passes = [Pass(name, partial(dot_product_attention, is_causal=causal), inputs)]
    peer = partial(jax.nn.dot_product_attention, is_causal=causal, implementation=grid.peer)
    try:
        theirs = Pass(name, peer, inputs)
        theirs.run()
    except (NotImplementedError, RuntimeError) as error:
        print(f"{grid.peer} refuses the next case: {str(error).splitlines()[0]}")
    else:
        _check(passes[0], theirs, grid.tolerance)
        passes.append(theirs)
    # Short calls are repeated more often, so that the host's jitter is small beside their sum.
    calls = max(3, min(16, grid.tokens // (2 * shape[1])))
    # The implementations alternate. The first round compiles, and does not count.
    times = [[p.seconds(calls) for p in passes] for _ in range(1 + rounds)][1:]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def main(words: Sequence[str] | None = None) -> None:
    device = jax.devices()[0]
    grid = GRIDS["cpu" if device.platform == "cpu" else "gpu"]
    parser = argparse.ArgumentParser("python -m ioattn_jax.bench", description=__doc__)
    parser.add_argument("--dims", type=int, nargs="+", default=grid.dims)
    parser.add_argument("--lengths", type=int, nargs="+", default=grid.lengths)
    parser.add_argument("--passes", choices=PASSES, nargs="+", default=list(PASSES))
    parser.add_argument("--tokens", type=int, default=grid.tokens, help="batch * length")
    parser.add_argument("--rounds", type=int, default=15, help="the median of this many counts")
    flags = parser.parse_args(words)

    print(f"{device.device_kind}, JAX {jax.__version__}, {grid.dtype}; speeds are in TFLOP/s")
    for name in flags.passes:
        print(f"\n{name:<9}{'dim':>5}{'length':>8}{'ioattn':>9}{grid.peer:>9}{'ratio':>8}")
        ratios = []
        for dim, causal, length in product(flags.dims, (False, True), flags.lengths):
            batch, heads = max(flags.tokens // length, 1), max(grid.width // dim, 1)
            times = measure(grid, name, (batch, length, heads, dim), causal, flags.rounds)
            scores = batch * heads * length * ((length + 1) / 2 if causal else length)
            speeds = "".join(f"{4e-12 * PASSES[name] * dim * scores / t:>9.3g}" for t in times)
            line = f"{'causal' if causal else 'full':<9}{dim:>5}{length:>8}{speeds}"
            # On a busy host, the difference of two times can be negative.
            if len(times) == 2 and min(times) > 0:
                ratios.append(times[1] / times[0])
                line += f"{ratios[-1]:>7.2f}x"
            print(line, flush=True)
        if ratios:
            print(
                f"geometric mean {statistics.geometric_mean(ratios):.2f}x, worst {min(ratios):.2f}x"
            )


if __name__ == "__main__":
    main()
