"""ioattn.BlockMask."""

from __future__ import annotations

import copyreg
import json
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.types import Device

from ioattn._native import _core
from ioattn._ops.arguments import allocate, integer, integer_pair, local_tensor
from ioattn._torch import constant_result, dispatched, jit_tracing, untraced

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BUILDERS: dict[str, Callable[..., _core.Pattern]] = {
    builder.__name__: builder
    for builder in (_core.butterfly, _core.strided, _core.sliding_window, _core.bigbird)
}
#: A pattern of more blocks or tiles is stored sparse. The kernels search a sparse mask and index a
#: dense one, which is faster while it is small.
_MOST_DENSE_BLOCKS = 2**20


class _Recipe(NamedTuple):
    """The call that builds a pattern. Its arguments start with the length and the block size."""

    builder: str
    arguments: Sequence[Any]
    keys: int

    @staticmethod
    def parse(text: str) -> _Recipe:
        return _Recipe(*json.loads(text))

    def suits_sparse(self) -> bool:
        length, block_size = self.arguments[:2]
        return bool(length * self.keys > _MOST_DENSE_BLOCKS * min(block_size, 128) ** 2)

    def build(self, sparse: bool, device: Device) -> tuple[Tensor, tuple[int, int], int]:
        """The blocks, the layout's shape, and how many blocks are visible."""
        storage = _core.Storage.sparse if sparse else _core.Storage.dense
        pattern = _BUILDERS[self.builder](*self.arguments, storage)
        shape = pattern.rows, pattern.columns
        data = np.frombuffer(pattern.data, np.int32 if sparse else np.bool_)
        with torch.inference_mode(False):
            blocks = torch.tensor(data if sparse else data.reshape(shape), device=device)
        return blocks, shape, pattern.visible


class BlockMask:
    """Which blocks of keys each block of queries sees. Attention skips the rest.

    A mask copies its layout and is prepared once, on the layout's device; it never changes, and any
    number of calls may share it. The builders' patterns look both ways: add causal=True to the call
    to hide the future. A builder's mask on the meta device, where from_pretrained makes a model, is
    built on its inputs' device at first use.

    Preparing runs on the current stream, and does not synchronise. It takes about a byte for each
    8192 scores of a layout, whereas a builder's time and memory follow the visible blocks, up to
    1 GiB. A mask can be pickled, deep-copied and read by torch.load.

    Args:
        layout: Bool, (..., query blocks, key blocks), which broadcasts over batch and heads. True
            is visible. The last block of either axis may be cut short by the sequence's end. For
            packed input, the last two axes cover the longest sequence.
        block_size: Any size from 16 up, or a (query, key) pair of them.
    """

    _recipe: str | None = None  # As JSON, whose numbers torch.compile cannot make symbolic.
    _sparse_shape: tuple[int, int] | None = None
    _prepared: Tensor | None = None
    _visible: int | None = None
    _dense: BlockMask | None = None  # A sparse pattern's copy, once something has needed it.
    _built: dict[torch.device, tuple[Tensor, Tensor | None]]  # For a pattern on the meta device.

    def __init__(self, layout: Tensor, block_size: int | tuple[int, int] = 128) -> None:
        layout = local_tensor("layout", layout)
        self._block_size = integer_pair("block_size", block_size)
        self._shape = layout.shape
        for axis in range(layout.dim() - 2):
            if layout.stride(axis) == 0 and layout.shape[axis] > 1:
                layout = layout.narrow(axis, 0, 1)  # An expanded axis needs only one plane.
        with torch.inference_mode(False):  # Or autograd could never save these.
            self._blocks = layout.clone(memory_format=torch.contiguous_format)
            if not layout.is_meta:
                self._prepared = _core.prepare(self._blocks, self._block_size, allocate)

    @classmethod
    def butterfly(cls, length: int, block_size: int = 128, *, device: Device = None) -> BlockMask:
        """Block i sees itself and each block i XOR 2**k."""
        length, block_size = _integers(length=length, block_size=block_size)
        return cls._of(_Recipe("butterfly", (length, block_size), length), device)

    @classmethod
    def strided(
        cls, length: int, block_size: int = 128, *, stride: int | None = None, device: Device = None
    ) -> BlockMask:
        """Block i sees block j if they are less than `stride` blocks apart, or a multiple of it.

        The default stride is the square root of the number of blocks, rounded up.
        """
        length, block_size = _integers(length=length, block_size=block_size)
        stride = None if stride is None else integer("stride", stride)
        return cls._of(_Recipe("strided", (length, block_size, stride), length), device)

    @classmethod
    def sliding_window(
        cls,
        length: int,
        block_size: int = 128,
        *,
        window: int | tuple[int, int],
        global_tokens: int = 0,
        key_length: int | None = None,
        device: Device = None,
    ) -> BlockMask:
        """The fewest whole blocks that cover a window and some global tokens.

        Args:
            window: The tokens that a query sees on either side of its position, or (left, right).
            global_tokens: The first this many positions see, and are seen by, all.
            key_length: If it is not `length`, the last query stands at the last key.
        """
        length, block_size = _integers(length=length, block_size=block_size)
        left, right = integer_pair("window", window)
        tokens = integer("global_tokens", global_tokens)
        keys = length if key_length is None else integer("key_length", key_length)
        arguments = length, block_size, left, right, tokens, keys
        return cls._of(_Recipe("sliding_window", arguments, keys), device)

    @classmethod
    def bigbird(
        cls,
        length: int,
        block_size: int = 128,
        *,
        window_blocks: int = 1,
        global_blocks: int = 2,
        random_blocks: int = 3,
        seed: int = 0,
        device: Device = None,
    ) -> BlockMask:
        """A window, global blocks and random blocks.

        Args:
            window_blocks: A block sees itself and this many on either side.
            global_blocks: The first this many see, and are seen by, all.
            random_blocks: A block also sees this many of the rest.
            seed: It picks the same blocks on every machine. PyTorch's generator is not used.
        """
        arguments = _integers(
            length=length,
            block_size=block_size,
            window_blocks=window_blocks,
            global_blocks=global_blocks,
            random_blocks=random_blocks,
            seed=seed,
        )
        return cls._of(_Recipe("bigbird", tuple(arguments), arguments[0]), device)

    @classmethod
    def _of(cls, recipe: _Recipe, device: Device) -> BlockMask:
        sparse, block_size = recipe.suits_sparse(), recipe.arguments[1]
        blocks, shape, visible = recipe.build(sparse, device)
        if sparse:
            mask = cls.__new__(cls)
            mask._blocks, mask._block_size = blocks, (block_size, block_size)
            mask._shape, mask._sparse_shape = torch.Size(shape), shape
        else:
            mask = cls(blocks, block_size)
        mask._recipe, mask._visible, mask._built = json.dumps(recipe), visible, {}
        return mask

    @property
    def layout(self) -> Tensor:
        """A copy, with a byte for each block: changing it leaves the mask alone."""
        if self._recipe is not None and self._sparse_shape is not None:
            return _Recipe.parse(self._recipe).build(False, self.device)[0]
        return self._blocks.clone().expand(self._shape)

    @property
    def block_size(self) -> tuple[int, int]:
        """(query, key)."""
        return self._block_size

    @property
    def device(self) -> torch.device:
        return self._blocks.device

    @property
    def density(self) -> float:
        """The share of the blocks that is visible. Reading it waits for the GPU."""
        if self._visible is not None:
            return self._visible / max(self._shape.numel(), 1)
        return int(self._values().count_nonzero()) / max(self._blocks.numel(), 1)

    def to(self, device: Device) -> BlockMask:
        """The same mask, prepared on `device`."""
        device = self._blocks.new_empty(0, device=device).device
        if device == self.device:
            return self
        if self._recipe is not None:
            return self._of(_Recipe.parse(self._recipe), device)
        return type(self)(self._values().to(device).expand(self._shape), self._block_size)

    def plot(self, axes: Axes | None = None) -> Axes:
        """Draws the blocks on matplotlib's `axes`, or in a new figure.

        Where batch entries or heads differ, a block's shade is the share of them that see it.
        """
        from matplotlib import pyplot

        if axes is None:
            _, axes = pyplot.subplots(layout="constrained")
        recipe = None if self._recipe is None else _Recipe.parse(self._recipe)
        blocks = self._values() if recipe is None else recipe.build(False, "cpu")[0]
        shares = blocks[None].flatten(0, -3).cpu().float().mean(dim=0)
        queries, keys = (n * size for n, size in zip(shares.shape, self._block_size, strict=True))
        axes.imshow(shares.numpy(), cmap="Blues", vmin=0, vmax=1, extent=(0, keys, queries, 0))
        axes.set(xlabel="key", ylabel="query", title=f"density {self.density:.2%}")
        return axes

    def __repr__(self) -> str:
        known = self._recipe is not None or not self._blocks.is_meta
        density = f" density={self.density:.2%}," if known else ""
        return (
            f"BlockMask(shape={tuple(self._shape)}, block_size={self._block_size},"
            f"{density} device='{self.device}')"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """The prepared bytes belong to one version of the library, so a copy prepares its own."""
        if self._recipe is None:
            return type(self), (self.layout, self._block_size)
        # The empty tensor carries the device, so that torch.load can change it.
        state = self._recipe, self._blocks.new_empty(0)
        return copyreg.__newobj__, (type(self),), state  # type: ignore[attr-defined]

    def __setstate__(self, state: tuple[str, Tensor]) -> None:
        recipe, like = state
        vars(self).update(vars(self._of(_Recipe.parse(recipe), like.device)))

    def _hides_nothing(self, q: Tensor, k: Tensor) -> bool:
        """Whether this is a builder's pattern that suits the call, and in which all blocks show.

        A traced program keeps its mask, and so is not tied to lengths that the mask alone allows.
        """
        if torch.compiler.is_compiling() or self._visible != self._shape.numel():
            return False
        if jit_tracing() or dispatched() or q.dim() != 4 or k.dim() != 4 or q.device != self.device:
            return False
        rows, columns = self._block_size
        return self._shape == (-(-q.shape[1] // rows), -(-k.shape[1] // columns))

    def _stored_dense(self, device: torch.device) -> BlockMask:
        """The same mask with a byte for each block, from which parts can be cut."""
        if self._recipe is None or self._sparse_shape is None:
            return self
        device = device if self._blocks.is_meta else self.device
        if self._dense is None or self._dense.device != device:
            layout, _, _ = _Recipe.parse(self._recipe).build(False, device)
            self._dense = BlockMask(layout, self._block_size)
        return self._dense

    def _values(self) -> Tensor:
        if self._blocks.is_meta:
            raise ValueError(
                "block_mask was made from a layout on the meta device, which holds no values. Make"
                ' the layout with device="cpu" and call mask.to(device), or use a builder such as'
                " BlockMask.sliding_window"
            )
        return self._blocks

    def _tensors_on(self, device: torch.device) -> tuple[Tensor, Tensor | None]:
        """The blocks and the prepared bytes that a call on `device` reads."""
        if not self._blocks.is_meta or device.type == "meta":
            return self._blocks, self._prepared
        if self._recipe is None:
            return self._values(), None
        if torch.compiler.is_dynamo_compiling():
            return _build_tensors(self._recipe, device)
        if device not in self._built:
            self._built[device] = _build_tensors(self._recipe, device)
        return self._built[device]


@constant_result
def _build_tensors(recipe: str, device: torch.device) -> tuple[Tensor, Tensor | None]:
    """They are real even while a program is traced or transformed, and are constants to it."""
    with untraced():
        mask = BlockMask._of(_Recipe.parse(recipe), device)
    return mask._blocks, mask._prepared


def _integers(**values: object) -> list[int]:
    return [integer(name, value) for name, value in values.items()]
