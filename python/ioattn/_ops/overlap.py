"""Whether two strided tensors have a byte in common."""

from collections import Counter
from collections.abc import Sequence
from math import gcd

from torch import Tensor

from ioattn._torch import share_storage


def overlap(a: Tensor, b: Tensor) -> bool:
    """The answer is exact, so views that interleave in one buffer do not overlap.

    A byte of `a` lies some steps above its first, and a byte of `b` some steps below its last. The
    two are one byte if all those steps together cover the distance between the first and the last.
    """
    if not share_storage(a, b) or a.numel() == 0 or b.numel() == 0:
        return False
    of_b = _steps(b)
    distance = b.data_ptr() + _reach(list(of_b.items())) - a.data_ptr()
    return _can_cover(distance, sorted((_steps(a) + of_b).items(), reverse=True))


def _steps(tensor: Tensor) -> Counter[int]:
    """For each length of a step in bytes, the most steps that stay inside the tensor."""
    steps = Counter({1: tensor.itemsize - 1})
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        if stride > 0:
            steps[stride * tensor.itemsize] += size - 1
    return steps


def _reach(steps: Sequence[tuple[int, int]]) -> int:
    return sum(length * most for length, most in steps)


def _can_cover(distance: int, steps: Sequence[tuple[int, int]]) -> bool:
    """The longest steps come first, which leaves few counts to try for each."""
    if not steps:
        return distance == 0
    (length, most), *shorter = steps
    # Single bytes may not bridge the gap to a multiple of what the other lengths have in common.
    common = gcd(*(each for each, _ in steps if each > 1))
    if common and distance % common > dict(steps).get(1, 0):
        return False
    fewest = max(-((_reach(shorter) - distance) // length), 0)
    counts = range(fewest, min(distance // length, most) + 1)
    return any(_can_cover(distance - count * length, shorter) for count in counts)
