"""Between FlexAttention's BlockMask, which lists blocks, and ioattn's layouts of them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, noop_mask

from ioattn._native import _core
from ioattn._ops.arguments import allocate, wrong_type
from ioattn._ops.options import CAPTURED, MaskMod, Options, parse, without
from ioattn._torch import dispatched, exporting, version_of
from ioattn._trace.offset import reads

#: The kernels skip whole cells of this size. Blocks of other sizes go through the mask function.
_CELL = 64
_LISTS = tuple(
    f"{kind}{side}_{part}"
    for kind in ("", "full_")
    for side in ("kv", "q")
    for part in ("num_blocks", "indices")
)


class ClassifiedBlockMask(BlockMask):
    """A BlockMask that makes its lists only when they are read. ioattn's kernels need none."""

    # Later releases of PyTorch have these fields for their deterministic backward pass.
    dq_write_order = dq_write_order_full = dq_kv_order = dq_kv_order_spt = None

    def __init__(
        self,
        some: Tensor,
        every: Tensor,
        seq_lengths: tuple[int, int],
        block_size: tuple[int, int],
        mask_mod: MaskMod,
        traced: Options,
    ) -> None:
        self.seq_lengths, self.BLOCK_SIZE, self.mask_mod = seq_lengths, block_size, mask_mod
        self.assigned = False
        self.versions: list[int | None] = []  # They are those of the lists, when they were made.
        # Blocks that were found for one batch entry or head say nothing of the others.
        self.classified = mask_mod
        self.unclassified_axes = [
            axis
            for axis, index in enumerate(("batch", "head"))
            if some.shape[axis] == 1 and reads(traced["mask_mod"], index)
        ]
        # A function of positions and numbers alone is as quick to classify anew, and a window then
        # runs as the built-in one.
        self.traced = None if CAPTURED["mask_mod"][0] in traced else traced
        self.layouts = {"blocks": some, "full_blocks": every}
        if _is_made_of_cells(block_size) and not (dispatched() or some.is_meta):
            self.layouts["prepared"] = _core.prepare(some, block_size, allocate)
            self.layouts["full_prepared"] = _core.prepare(every, block_size, allocate)

    def __getattr__(self, name: str) -> Any:
        if name not in _LISTS:
            raise AttributeError(name)
        some, every = self.layouts["blocks"], self.layouts["full_blocks"].clone()
        # PyTorch counts no block as full that the end of a sequence cuts short.
        (queries, keys), (query_block, key_block) = self.seq_lengths, self.BLOCK_SIZE
        every[..., queries // query_block :, :] = every[..., keys // key_block :] = False
        listed = BlockMask.from_kv_blocks(
            *_as_lists(some & ~every), *_as_lists(every), self.BLOCK_SIZE
        )
        for field in _LISTS:
            vars(self).setdefault(field, getattr(listed, field))
        self.versions = [version_of(vars(self)[field]) for field in _LISTS]
        return vars(self)[name]

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in _LISTS:
            self.assigned = True

    def is_unchanged(self) -> bool:
        """Whoever has read the lists may have changed them."""
        if self.assigned or not self.versions:
            return not self.assigned
        if dispatched() or None in self.versions:
            return False
        return self.versions == [version_of(vars(self)[field]) for field in _LISTS]


def options_of(mask: BlockMask, q: Tensor, k: Tensor) -> Options:
    """For heads-first tensors."""
    if not isinstance(mask, BlockMask):
        wrong_type("block_mask", mask, "a BlockMask from create_block_mask")
    lengths = q.shape[2], k.shape[2]
    if tuple(mask.seq_lengths) != lengths:
        raise ValueError(
            f"block_mask was made for the lengths {tuple(mask.seq_lengths)}; the query and the key"
            f" have {lengths}"
        )
    block_size = tuple(mask.BLOCK_SIZE)
    function = {} if mask.mask_mod is noop_mask else parse(q, {"mask_mod": mask.mask_mod})
    if isinstance(mask, ClassifiedBlockMask) and mask.is_unchanged():
        repeats = mask.traced is not None and function == mask.traced
        exceeds = mask.mask_mod is mask.classified and any(
            q.shape[i] > 1 for i in mask.unclassified_axes
        )
        if (repeats or exceeds) and _covers(mask, q):
            return function
        layouts = mask.layouts
    else:
        layouts = _layouts_of(mask, lengths)
    if not _is_made_of_cells(block_size):
        return parse(q, {"mask_mod": _as_function(mask, layouts)})
    options: Any = {"query_block": block_size[0], "key_block": block_size[1], **layouts}
    if exporting():  # The prepared bytes belong to one version of the library.
        options = without(options, "prepared", "full_prepared")
    if mask.mask_mod is noop_mask:
        return without(options, "full_blocks", "full_prepared")
    return {**options, **function}


def _covers(mask: ClassifiedBlockMask, q: Tensor) -> bool:
    """If it does not, the library is to say why."""
    blocks = mask.layouts["blocks"]
    return blocks.device == q.device and all(blocks.shape[i] in (1, q.shape[i]) for i in (0, 1))


def _is_made_of_cells(block_size: tuple[int, ...]) -> bool:
    return all(size % _CELL == 0 and size <= 2**20 for size in block_size)


def _as_lists(layout: Tensor) -> tuple[Tensor, Tensor]:
    shown = layout.to(torch.int32)
    order = shown.argsort(dim=-1, descending=True, stable=True)
    return shown.sum(dim=-1, dtype=torch.int32), order.to(torch.int32)


def _layouts_of(mask: BlockMask, lengths: tuple[int, int]) -> dict[str, Tensor]:
    rows, columns = (
        (n + size - 1) // size for n, size in zip(lengths, mask.BLOCK_SIZE, strict=True)
    )

    def layout(counts: Tensor, indices: Tensor) -> Tensor:
        counts, indices = counts[..., :rows], indices[..., :rows, :]
        in_use = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
        # All other slots go to one more column.
        places = torch.where(in_use & (indices >= 0) & (indices < columns), indices, columns).long()
        blank = indices.new_zeros((*indices.shape[:-1], columns + 1), dtype=torch.bool)
        return blank.scatter(-1, places, True)[..., :columns]

    partial = layout(mask.kv_num_blocks, mask.kv_indices)
    if mask.full_kv_num_blocks is None or mask.full_kv_indices is None:
        return {"blocks": partial, "full_blocks": torch.zeros_like(partial)}
    full = layout(mask.full_kv_num_blocks, mask.full_kv_indices)
    return {"blocks": partial | full, "full_blocks": full}


def _as_function(mask: BlockMask, layouts: dict[str, Tensor]) -> MaskMod:
    some, every = (x[(None,) * (4 - x.dim())] for x in (layouts["blocks"], layouts["full_blocks"]))
    mask_mod, (query_block, key_block) = mask.mask_mod, mask.BLOCK_SIZE

    def within_blocks(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        plane = b if some.shape[0] > 1 else 0, h if some.shape[1] > 1 else 0
        block = *plane, i // query_block, j // key_block
        shown: Tensor = some[block] & (every[block] | mask_mod(b, h, i, j))
        return shown

    return within_blocks
