"""Calls on DTensors. Batch entries and heads are independent, so each rank attends to its own.

A string names a tensor's last axes: "b" is the batch, "h" the query's heads, "g" the KV heads, and
"." any other. Nothing here communicates in the forward pass.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ioattn._ops.arguments import plain_tensor
from ioattn._ops.options import CAPTURED, Options, reseeded, without
from ioattn._torch import is_dtensor, is_plain_shard
from ioattn._trace.offset import offset_indices

#: The axes of the options that are tensors, and whether those broadcast.
_OPTIONS = {
    **dict.fromkeys(("bias", "mask", "blocks", "full_blocks"), ("bh..", True)),
    "alibi_slopes": ("bh", True),
    "sinks": ("h", False),
    "kv_lengths": ("b", False),
    **dict.fromkeys(
        (
            "cu_seqlens_q",
            "cu_seqlens_k",
            "dropout_seed",
            *CAPTURED["score_mod"],
            *CAPTURED["mask_mod"],
        ),
        ("", True),
    ),
}
#: A *cut* is the tensor's axis that one axis of the mesh divides, or one of these two. The compiler
#: cannot compare placements themselves.
_WHOLE, _OTHER = -1, -2
_NOUNS = {"b": "batch entries", "h": "heads", "g": "KV heads"}


def axes_of(options: Options) -> tuple[str, str, str, str]:
    """Those of q, of k and v, of an output that has its heads inside, and of the LSE."""
    if "cu_seqlens_q" in options:
        return ".h.", ".g.", ".h.", "h."
    return (
        ("bh..", "bg..", "b.h.", "bh.")
        if "heads_first" in options
        else ("b.h.", "b.g.", "b.h.", "bh.")
    )


def refuse_dtensors(tensors: Mapping[str, object], first: str = "q") -> None:
    """Explains why the binding has refused a call whose `first` tensor is a plain one."""
    for name, tensor in tensors.items():
        if is_dtensor(tensor):
            raise TypeError(
                f"{spoken(name)} is a DTensor, but {first} is not; make {first} one with"
                " DTensor.from_local, or pass this rank's part with to_local()"
            ) from None


class Shards:
    """How q is divided, which the other tensors and the results follow."""

    def __init__(self, q: Any, axes: str, name: str = "q") -> None:
        _require_rank(name, q, axes)
        self._name, self._mesh = name, q.device_mesh
        self._extents = {role: q.shape[axes.index(role)] for role in "bh" if role in axes}
        allowed, cuts = [axes.index(role) for role in self._extents], _cuts_of(q)
        if any(cut != _WHOLE and cut not in allowed for cut in cuts):
            raise ValueError(
                f"{name} has the placements {q.placements}, but may be sharded only by"
                f" {'batch or head' if 'b' in axes else 'head'}; redistribute it to"
                f" {', '.join(f'Shard(dim={axis})' for axis in allowed)} or Replicate(). For a"
                " sharded sequence, pass the local tensors to ioattn.distributed.ring_attention"
            )
        #: For each axis of the mesh, "b" or "h" if it divides those, and otherwise "".
        self._roles = ["" if cut == _WHOLE else axes[cut] for cut in cuts]
        self._coordinate = self._mesh.get_coordinate()
        if self._coordinate is None:
            raise ValueError(f"{name}'s mesh does not hold this process; only its members may call")

    def divides(self, role: str) -> bool:
        return role in self._roles

    def require_groups(self, name: str, keys: Tensor, axes: str) -> None:
        """Notes the number of KV heads. Each rank's query heads must read its own KV heads."""
        _require_rank(name, keys, axes)
        heads, kv_heads = self._extents["h"], keys.shape[axes.index("g")]
        self._extents["g"] = kv_heads
        ranks = self._ranks("h")
        if ranks > 1 and kv_heads not in (1, heads) and (kv_heads % ranks or heads % ranks):
            raise ValueError(
                f"{self._name}'s {heads} heads are sharded over {ranks} ranks, which must divide"
                f" them and {name}'s {kv_heads}; repeat the KV heads, or shard by batch"
            )

    def cuts(
        self, name: str, tensor: Any, axes: str, broadcasts: bool = False, in_place: bool = False
    ) -> list[int]:
        """Those that `tensor` needs. It raises if reaching them would take communication."""
        needed = [self._cut(name, tensor, axes, role, broadcasts) for role in self._roles]
        if not is_dtensor(tensor):
            if in_place or "g." in axes:
                raise ValueError(
                    f"{self._name} is a DTensor, but {name} is not; make it one with"
                    " DTensor.from_local"
                )
            return needed
        if tensor.device_mesh != self._mesh:
            raise ValueError(f"{spoken(name)} is on another mesh than {self._name}; use one mesh")
        for has, needs in zip(_cuts_of(tensor), needed, strict=True):
            if has != needs and (in_place or has != _WHOLE):
                raise ValueError(
                    f"{spoken(name)} has the placements {tensor.placements}, which do not suit"
                    f" {self._name}'s; redistribute it to {_placements(needed)}"
                )
        return needed

    def local(
        self, name: str, tensor: Any, axes: str, broadcasts: bool = False, in_place: bool = False
    ) -> Tensor:
        """This rank's part. A plain tensor stands for the whole, and gets the whole's gradient."""
        from torch.distributed.tensor import DTensor, Partial, Replicate

        needed = self.cuts(name, tensor, axes, broadcasts, in_place)
        pairs = list(zip(self._roles, needed, strict=True))
        if not is_dtensor(tensor):
            if not (tensor.requires_grad and torch.is_grad_enabled()):
                for role, axis in {role: cut for role, cut in pairs if cut != _WHOLE}.items():
                    tensor = tensor.narrow(axis, *self._span(role, tensor.shape[axis]))
                return plain_tensor(name, tensor)
            tensor = DTensor.from_local(tensor, self._mesh, [Replicate() for _ in needed])
        if _cuts_of(tensor) != needed:
            tensor = tensor.redistribute(placements=_placements(needed))
        # The ranks that share a tensor, but not their queries, each find a part of its gradient.
        summed = [Partial() if role and cut == _WHOLE else _placement(cut) for role, cut in pairs]
        return plain_tensor(name, tensor.to_local(grad_placements=summed))

    def inputs(self, tensors: Sequence[Tensor], options: Options) -> list[Tensor]:
        """This rank's part of q, k and perhaps v."""
        of_q, of_k, _, _ = axes_of(options)
        self.require_groups("k", tensors[1], of_k)
        return [
            self.local(name, x, of_q if name == "q" else of_k)
            for name, x in zip("qkv", tensors, strict=False)
        ]

    def options(self, whole: Options) -> Options:
        """The options under which this rank's part is attention of its own."""
        options: Any = without(whole, "out_heads_first")
        for name, (axes, broadcasts) in _OPTIONS.items():
            if name in options:
                options[name] = self.local(name, options[name], axes, broadcasts)
        if "blocks" in whole and options["blocks"].shape != whole["blocks"].shape:
            options = without(options, "prepared", "full_prepared")
        part = 0
        for role, index in ("b", "batch"), ("h", "head"):
            if self.divides(role):
                start, _ = self._span(role, self._extents[role])
                options = offset_indices(options, start, index)
                part = part * self._extents[role] + start
        if "dropout_seed" in options and any(self._roles):
            # The ring and Ulysses reseed again, and number their parts from zero up.
            options["dropout_seed"] = reseeded(options["dropout_seed"], -1 - part)
        return options  # type: ignore[no-any-return]

    def whole(self, local: Tensor, axes: str) -> Tensor:
        """The DTensor of which each rank has computed a contiguous part."""
        from torch.distributed.tensor import DTensor

        sizes = zip(axes, local.shape, strict=True)
        shape = [self._extents[role] if self.divides(role) else size for role, size in sizes]
        strides = [1]
        for size in shape[:0:-1]:
            strides = [strides[0] * max(size, 1), *strides]
        placements = _placements([axes.index(role) if role else _WHOLE for role in self._roles])
        return DTensor.from_local(
            local, self._mesh, placements, shape=torch.Size(shape), stride=tuple(strides)
        )

    def destination(self, out: Tensor | None, axes: str) -> Tensor | None:
        """This rank's part of a caller's tensor for the output, which shares the whole's memory."""
        return None if out is None else self.local("out", out, axes, in_place=True)

    def results(self, local: Any, options: Options, out: Tensor | None = None) -> Any:
        """`local` is the output, or a tuple of it and tensors that are shaped as the LSE. If the
        output is a part of `out`, that stands for it."""
        _, _, of_out, of_lse = axes_of(options)
        several = isinstance(local, tuple)
        if out is None:
            out = self.whole(local[0] if several else local, of_out)
        if "out_heads_first" in options:
            out = out.transpose(1, 2)
        return (out, *[self.whole(x, of_lse) for x in local[1:]]) if several else out

    def _cut(self, name: str, tensor: Tensor, axes: str, role: str, broadcasts: bool) -> int:
        """The tensor's axis that is divided as q's `role` is, if there is one."""
        role = "g" if role == "h" and "g" in axes else role
        if not role or role not in axes:
            return _WHOLE
        axis, whole = tensor.dim() - len(axes) + axes.index(role), self._extents[role]
        if axis < 0 or (broadcasts and tensor.shape[axis] == 1):
            return _WHOLE
        # The library sees only the parts, which may agree where the wholes do not.
        if tensor.shape[axis] != whole:
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)}; it must have {whole} {_NOUNS[role]}"
            )
        return _WHOLE if role == "g" and whole == 1 and self._extents["h"] != 1 else axis

    def _ranks(self, role: str) -> int:
        ranks = 1
        for axis, each in enumerate(self._roles):
            ranks *= self._mesh.size(axis) if each == role else 1
        return ranks

    def _span(self, role: str, length: int) -> tuple[int, int]:
        """The start and the length of this rank's part. DTensor cuts as torch.chunk does."""
        start = 0
        for axis, each in enumerate(self._roles):
            if each == role:
                ranks = self._mesh.size(axis)
                chunk = (length + ranks - 1) // ranks
                skipped = min(chunk * self._coordinate[axis], length)
                start, length = start + skipped, min(chunk, length - skipped)
        return start, length


def _cuts_of(tensor: Any) -> list[int]:
    return [
        each.dim if is_plain_shard(each) else (_WHOLE if each.is_replicate() else _OTHER)
        for each in tensor.placements
    ]


def _placement(cut: int) -> Any:
    from torch.distributed.tensor import Replicate, Shard

    return Replicate() if cut == _WHOLE else Shard(cut)


def _placements(cuts: Sequence[int]) -> tuple[Any, ...]:
    return tuple([_placement(cut) for cut in cuts])


def _require_rank(name: str, tensor: Tensor, axes: str) -> None:
    if tensor.dim() != len(axes):
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must have {len(axes)} axes")


def spoken(name: str) -> str:
    for function, names in CAPTURED.items():
        if name in names:
            return f"a tensor that {function} captures"
    return name
