#include "core/block_mask.h"

#include <string>

#include "core/arena.h"
#include "core/argument.h"
#include "core/broadcast.h"
#include "core/dispatch.h"

namespace ioattn {
namespace {

Argument blocks_of(const char* name, const BlockLayout& layout) {
  const Argument blocks(name, layout.blocks, axes::kBlocks);
  blocks.expect_dtype({DType::boolean});
  for (const i64 size : {layout.query_block, layout.key_block}) {
    if (size < rules::kSmallestBlock || size > rules::kMaxLength) {
      blocks.reject("has a block_size of " + std::to_string(size) + "; it must be from " +
                    std::to_string(rules::kSmallestBlock) + " to " +
                    std::to_string(rules::kMaxLength));
    }
  }
  return blocks;
}

rules::MaskSide take_side(const rules::Layout& layout, int batches, int heads, Arena& arena) {
  rules::MaskSide side = {
      .layout = layout,
      .batches = batches,
      .heads = heads,
      .strips = ceil_div(layout.rows * layout.row_size, rules::kStrip),
      .row_words = ceil_div(layout.columns * layout.column_size, 32 * rules::kCell)};
  side.words = arena.take<rules::Cells>(side.planes() * side.cell_rows() * side.row_words);
  side.costs = arena.take<int>(side.planes() * side.strips);
  side.order = arena.take<int>(side.planes() * side.strips);
  side.heavy = arena.take<int>(1);
  return side;
}

rules::BlockMask take_mask(const BlockLayout& given, Arena& arena) {
  const Argument blocks = blocks_of("layout", given);
  const View view = blocks.view();
  const int batches = blocks.extent(Axis::batch, "batch size");
  const int heads = blocks.extent(Axis::head, "head count");
  const auto row_size = static_cast<int>(given.query_block);
  const auto column_size = static_cast<int>(given.key_block);
  const rules::Layout layout = {
      .data = static_cast<const unsigned char*>(view.data),
      .batch_stride = batches > 1 ? view.batch_stride : 0,
      .head_stride = heads > 1 ? view.head_stride : 0,
      .row_stride = view.row_stride,
      .column_stride = view.column_stride,
      .rows = blocks.extent(Axis::row, "query blocks", 0, rules::kMaxLength / row_size),
      .columns = blocks.extent(Axis::column, "key blocks", 0, rules::kMaxLength / column_size),
      .row_size = row_size,
      .column_size = column_size};
  // An expanded axis needs only one plane.
  const int distinct_batches = layout.batch_stride == 0 ? lesser(batches, 1) : batches;
  const int distinct_heads = layout.head_stride == 0 ? lesser(heads, 1) : heads;
  return {.by_query = take_side(layout, distinct_batches, distinct_heads, arena),
          .by_key = take_side(layout.transposed(), distinct_batches, distinct_heads, arena)};
}

rules::BlockMask in_memory(const BlockMask& mask) {
  // No more than any allocator gives, so that the bytes still serve when a framework moves them.
  Arena arena(mask.prepared.data, alignof(rules::Cells));
  const rules::BlockMask rule = take_mask(mask.layout, arena);
  expect_room("block_mask", mask.prepared, arena.bytes(), "prepared_size");
  return rule;
}

}  // namespace

rules::BlockMask block_mask_of(const BlockMask& mask, const Problem& problem) {
  if (!mask.layout.blocks.given()) return {};
  const Argument blocks = blocks_of("block_mask", mask.layout);
  blocks.expect_device(problem.device);
  const rules::Sequences& sequences = problem.sequences;
  expect_broadcast(blocks, Axis::batch, "batch size", sequences.count);
  expect_broadcast(blocks, Axis::head, "head count", problem.heads);

  const i64 rows = ceil_div<i64>(sequences.queries, mask.layout.query_block);
  const i64 columns = ceil_div<i64>(sequences.keys, mask.layout.key_block);
  if (!problem.has_own_lengths() &&
      (blocks.size(Axis::row) != rows || blocks.size(Axis::column) != columns)) {
    blocks.reject_shape("for " + std::to_string(sequences.queries) + " queries and " +
                        std::to_string(sequences.keys) + " keys in blocks of " +
                        to_string(Dims{mask.layout.query_block, mask.layout.key_block}) +
                        " its last two axes must be " + to_string(Dims{rows, columns}));
  }
  return in_memory(mask);
}

std::size_t prepared_size(const BlockLayout& layout) {
  Arena arena;
  take_mask(layout, arena);
  return arena.bytes();
}

BlockMask prepare(const BlockLayout& layout, Workspace memory, Stream stream) {
  const BlockMask mask = {.layout = layout, .prepared = memory};
  dispatch(SummaryCall{.device = layout.blocks.device, .mask = in_memory(mask)}, stream);
  return mask;
}

}  // namespace ioattn
