"""What travels through a model in the place of its attention mask."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from ioattn._torch import is_recording, made_in_this_graph, tree_map_only, version_of
from ioattn.transformers._padding import can_read, read_padding
from ioattn.transformers._pattern import Pattern


def _on_tensor(name: str) -> Callable[..., Any]:
    def method(self: "LazyMask", *args: Any) -> Any:
        return getattr(self.tensor(), name)(*args)

    return method


def _is_exporting() -> bool:
    """Whether Python itself runs this call for a graph, as under a non-strict export."""
    return is_compiling() and not is_dynamo_compiling()


class _Packing(NamedTuple):
    """The pattern that some position_ids gave.

    Attributes:
        stamp: It tells whether they have been refilled since. It is their version or, if they have
            none, a copy. It is None if neither could be taken.
        in_graph: Whether a graph found the pattern. Its stamp then means nothing outside it.
    """

    position_ids: Tensor
    stamp: int | Tensor | None
    in_graph: bool
    pattern: Pattern


class LazyMask:
    """A Pattern that passes for a (batch, 1, queries, keys) mask: sdpa's bool one, or eager's.

    Most models only hand their mask on. Some edit it, or add it to scores of their own; for those
    it becomes that tensor at first use, so that no pattern is lost.

    Attributes:
        pattern: It and `padding` never change, and only their tensors depend on the batch's values.
            Compiled layers read these, so that one graph serves every kind of padding.
        padding: Bool (batch, 1, 1, keys), which the pattern already takes into account.
        reduced: The cheapest form of the same pattern, for layers that are not compiled.
        unread: Whether the first such layer is to call `reduce_padding`.
        exported: Whether the mask was made under a non-strict export.
        packing: What a layer last found in its position_ids.
    """

    ndim = 4

    def __init__(
        self,
        pattern: Pattern,
        padding: Tensor | None,
        shape: tuple[int, int, int, int],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.pattern = self.reduced = pattern
        self.padding = padding
        self.shape = shape
        self.dtype = dtype
        self.device = device
        self.built: Tensor | None = None
        self.unread = False
        self.exported = _is_exporting()
        self.packing: _Packing | None = None

    def current_pattern(self, position_ids: Tensor | None = None) -> Pattern:
        """The form of the pattern that the running layer is to use."""
        # A graph cannot tell that a row holds one sample, so it gives that row offsets too. Later
        # layers drop them, and read their own position_ids as they do under any other mask.
        offsets = None if position_ids is None else self.pattern.offsets
        if offsets is not None and not self._is_made_in_each_run() and len(offsets[0]) == 2:
            whole = Pattern(self.pattern.window, self.pattern.anchor, self.pattern.mask)
            return whole.resolved(1, *self.shape[2:])
        if is_compiling():
            return self.pattern
        if self.unread:
            self.reduce_padding(position_ids)
        return self.reduced

    def reduce_padding(self, position_ids: Tensor | None = None) -> None:
        """Drops padding that hides nothing, and turns padding on the right into kv_lengths.

        On a GPU a mask costs every layer launches and a pass over K and V, and lengths do not. This
        synchronises once, which also tells whether a single row's `position_ids` restart.
        """
        if self.padding is None or not can_read(self.padding):
            return
        self.unread = False
        batch, _, queries, keys = self.shape
        kind = read_padding(self.padding, position_ids)
        if kind.all_real:
            unmasked = Pattern(self.pattern.window, self.pattern.anchor)
            self.reduced = unmasked.resolved(batch, queries, keys)
        elif kind.real_first:
            lengths = self.padding.sum((1, 2, 3)).expand(batch)
            self.reduced = self.pattern.resolved(batch, queries, keys, lengths)
        if position_ids is not None and not kind.restarts:
            self.remember(position_ids, self.reduced)

    def remember(self, position_ids: Tensor, pattern: Pattern) -> None:
        """Keeps the pattern that `position_ids` gave, for `recall` in later layers."""
        in_graph = is_recording()
        if in_graph and not self._is_made_in_each_run():
            return
        stamp: int | Tensor | None = version_of(position_ids)
        if stamp is None and can_read(position_ids):
            stamp = position_ids.clone()
        self.packing = _Packing(position_ids, stamp, in_graph, pattern)

    def recall(self, position_ids: Tensor) -> Pattern | None:
        """None unless these position_ids were remembered, and still hold the same values."""
        # A graph cannot check for a refill between its runs, so it trusts only a mask of its own.
        in_graph = is_recording()
        packing = None if in_graph and not self._is_made_in_each_run() else self.packing
        if packing is None or packing.position_ids is not position_ids:
            return None
        if packing.in_graph != in_graph or packing.stamp is None:
            return None
        if isinstance(packing.stamp, Tensor):
            return packing.pattern if packing.stamp.equal(position_ids) else None
        return packing.pattern if packing.stamp == version_of(position_ids) else None

    def _is_made_in_each_run(self) -> bool:
        """Whether the graph that is being recorded makes this mask. Nothing tells one CUDA graph's
        capture or one jit trace from the next, so no mask counts as theirs."""
        return self.exported if _is_exporting() else made_in_this_graph(self)

    def tensor(self) -> Tensor:
        if self.built is None:
            batch, _, queries, keys = self.shape
            visible = self.pattern.dense(batch, queries, keys, self.device)
            if self.dtype == torch.bool:
                self.built = visible.contiguous()
            else:
                zero = torch.zeros((), dtype=self.dtype, device=self.device)
                self.built = torch.where(visible, zero, torch.finfo(self.dtype).min)
        return self.built

    def to(self, *args: Any, **kwargs: Any) -> "LazyMask | Tensor":
        """A model spread over devices moves its mask before every layer."""
        target = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if self.built is not None or target.dtype != self.dtype:
            return self.tensor().to(target)
        if target.device == self.device:
            return self
        parts = self.pattern, self.padding, self.current_pattern()
        pattern, padding, reduced = tree_map_only(Tensor, lambda x: x.to(target.device), parts)
        moved = LazyMask(pattern, padding, self.shape, self.dtype, target.device)
        moved.reduced = reduced
        return moved

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.tensor(), name)

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        args, keywords = tree_map_only(cls, cls.tensor, (args, kwargs or {}))
        return function(*args, **keywords)


# Python looks operators up in the class, never through __getattr__.
for _operator in (
    *("getitem", "setitem", "eq", "ne", "lt", "le", "gt", "ge", "neg"),
    *("add", "radd", "sub", "rsub", "mul", "rmul", "truediv"),
    *("invert", "and", "rand", "or", "ror", "xor", "rxor"),
):
    setattr(LazyMask, f"__{_operator}__", _on_tensor(f"__{_operator}__"))
