#include "support/inputs.h"

#include <algorithm>
#include <cmath>
#include <random>

namespace ioattn::testing {
namespace {

Integers offsets_of(const Integers& lengths, int first) {
  Integers offsets = {first};
  for (const std::int64_t length : lengths) offsets.push_back(offsets.back() + length);
  return offsets;
}

int longest(const Array& rows, const Integers& offsets) {
  std::int64_t longest = offsets.empty() ? rows.shape[1] : 0;
  for (std::size_t i = 1; i < offsets.size(); ++i) {
    longest = std::max(longest, offsets[i] - offsets[i - 1]);
  }
  return static_cast<int>(longest);
}

int blocks_to_cover(const Array& rows, const Integers& offsets, int block) {
  return (longest(rows, offsets) + block - 1) / block;
}

bool has_score(const Inputs& in, int sequence, int i, int j) {
  if (!in.packed()) return in.kv_lengths.empty() || j < in.kv_lengths[sequence];
  return i < in.cu_seqlens_q[sequence + 1] - in.cu_seqlens_q[sequence] &&
         j < in.cu_seqlens_k[sequence + 1] - in.cu_seqlens_k[sequence];
}

/// In a mask, NaN stands for true.
void spoil_unused(Array& operand, const Inputs& in) {
  const int sequences = scores_shape(in)[0];
  for_each_index(operand.shape, [&](int b, int i, int h, int j) {
    const bool shared = operand.shape[0] == 1;
    for (int s = shared ? 0 : b; s < (shared ? sequences : b + 1); ++s) {
      if (has_score(in, s, i, j)) return;
    }
    operand(b, i, h, j) = kNan;
  });
}

void spoil_unused(Array& array, const Integers& offsets, const Integers& lengths) {
  for_each_index(array.shape, [&](int b, int i, int h, int c) {
    const bool outside = !offsets.empty() && (i < offsets.front() || i >= offsets.back());
    if (outside || (!lengths.empty() && i >= lengths[b])) array(b, i, h, c) = kNan;
  });
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, const Sizes& s) {
  return stream << "batch " << s.batch << ", " << s.queries << " queries, " << s.keys << " keys, "
                << s.heads << " heads on " << s.kv_heads << ", dims " << s.dim << " and "
                << s.v_dim;
}

Inputs random_inputs(DType dtype, const Sizes& s, const Options& options) {
  return {.dtype = dtype,
          .options = options,
          .q = random_array({s.batch, s.queries, s.heads, s.dim}, dtype, 1),
          .k = random_array({s.batch, s.keys, s.kv_heads, s.dim}, dtype, 2),
          .v = random_array({s.batch, s.keys, s.kv_heads, s.v_dim}, dtype, 3),
          .dout = random_array({s.batch, s.queries, s.heads, s.v_dim}, dtype, 4),
          .dlse = random_array({s.batch, s.queries, s.heads, 1}, accumulator_of(dtype), 5)};
}

Inputs packed_inputs(DType dtype, Sizes sizes, const Integers& query_lengths,
                     const Integers& key_lengths, const Options& options, int before, int after) {
  const Integers query_offsets = offsets_of(query_lengths, before);
  const Integers key_offsets = offsets_of(key_lengths, before);
  sizes.batch = 1;
  sizes.queries = static_cast<int>(query_offsets.back()) + after;
  sizes.keys = static_cast<int>(key_offsets.back()) + after;
  Inputs inputs = random_inputs(dtype, sizes, options);
  inputs.cu_seqlens_q = query_offsets;
  inputs.cu_seqlens_k = key_offsets;
  return inputs;
}

void add_random_blocks(Inputs& inputs, int query_block, int key_block, double density,
                       std::array<int, 2> planes) {
  Array visible({planes[0], blocks_to_cover(inputs.q, inputs.cu_seqlens_q, query_block), planes[1],
                 blocks_to_cover(inputs.k, inputs.cu_seqlens_k, key_block)});
  std::mt19937 generator(6);
  for (double& x : visible.values) x = static_cast<double>(generator() % 1000) < 1000 * density;
  inputs.blocks = {.visible = visible, .query_block = query_block, .key_block = key_block};
}

Shape scores_shape(const Inputs& in) {
  const int sequences = in.packed() ? static_cast<int>(in.cu_seqlens_q.size()) - 1 : in.q.shape[0];
  return {sequences, longest(in.q, in.cu_seqlens_q), in.q.shape[2], longest(in.k, in.cu_seqlens_k)};
}

Shape scores_shape(const Inputs& inputs, unsigned axes) {
  Shape shape = scores_shape(inputs);
  for (int axis = 0; axis < 4; ++axis) {
    if ((axes >> axis & 1) != 0) shape[axis] = 1;
  }
  return shape;
}

Operand random_bias(Shape shape, DType dtype) {
  return {.values = random_array(shape, dtype, 7), .dtype = dtype};
}

Operand random_mask(Shape shape) {
  Operand mask = {.values = Array(shape), .dtype = DType::boolean};
  std::mt19937 generator(8);
  for_each_index(shape, [&](int b, int i, int h, int j) {
    const int turn = (b + i / 64 + 2 * h + j / 64) % 3;
    mask.values(b, i, h, j) = turn == 0 ? generator() % 3 > 0 : turn == 1;
  });
  return mask;
}

Operand random_slopes(int batch, int heads, DType dtype) {
  Operand slopes = {.values = Array({batch, 1, heads, 1}), .dtype = dtype};
  std::mt19937 generator(9);
  for (double& x : slopes.values.values) {
    x = round_to(dtype, std::exp2(-1 - static_cast<double>(generator() % 600) / 100));
  }
  return slopes;
}

Operand random_sinks(int heads, DType dtype) {
  Operand sinks = {.values = random_array({1, 1, heads, 1}, dtype, 10), .dtype = dtype};
  for (double& x : sinks.values.values) x = round_to(dtype, x + 4);
  return sinks;
}

void add_every_operand(Inputs& inputs) {
  const Shape shape = scores_shape(inputs);
  inputs.mask = random_mask(shape);
  inputs.bias = random_bias(shape, inputs.dtype);
  inputs.slopes = random_slopes(shape[0], shape[2]);
  inputs.sinks = random_sinks(shape[2]);
}

Inputs with_unused_nan(Inputs inputs) {
  if (inputs.mask) spoil_unused(inputs.mask->values, inputs);
  if (inputs.bias) spoil_unused(inputs.bias->values, inputs);
  for (Array* keys : {&inputs.k, &inputs.v}) {
    spoil_unused(*keys, inputs.cu_seqlens_k, inputs.kv_lengths);
  }
  for (Array* queries : {&inputs.q, &inputs.dout}) spoil_unused(*queries, inputs.cu_seqlens_q, {});
  if (inputs.dlse) spoil_unused(*inputs.dlse, inputs.cu_seqlens_q, {});
  return inputs;
}

}  // namespace ioattn::testing
