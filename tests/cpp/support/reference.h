// Attention by its definition. Of the library's code it uses only dropout's bits.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "ioattn/options.h"
#include "support/array.h"
#include "support/buffer.h"

namespace ioattn::testing {

using Integers = std::vector<std::int64_t>;

struct Blocks {
  Array visible;  ///< (batch or 1, query blocks, heads or 1, key blocks)
  int query_block = 0;
  int key_block = 0;
};

/// Keys are adjacent, as in a contiguous (batch, heads, queries, keys) tensor.
inline constexpr Layout kByRows = {.order = {0, 2, 1, 3}};

/// An option's tensor that broadcasts over the scores.
struct Operand {
  Array values;  ///< (batch, queries, heads, keys), each of which may be 1
  DType dtype = DType::float32;
  Layout layout = kByRows;
  int rank = 4;  ///< Of a mask or bias; leading axes of extent 1 may be left out.

  [[nodiscard]] std::size_t index(int b, int i, int h, int j) const;
  double operator()(int b, int i, int h, int j) const { return values.values[index(b, i, h, j)]; }
};

/// A field that the references read must also join the key in recall.cpp.
struct Inputs {
  DType dtype = DType::float32;
  Options options;  ///< Without its tensors, whose values follow.
  Array q, k, v, dout;
  std::optional<Array> dlse;
  Integers dropout_seed = {0x123456789abc, -5};
  Integers kv_lengths;
  Integers cu_seqlens_q, cu_seqlens_k;  ///< If given, the arrays have a batch of one.
  DType index_dtype = DType::int32;
  std::optional<Blocks> blocks;
  std::optional<Operand> mask, bias, slopes, sinks;
  bool wants_gradients = true;  ///< If not, the references compute only out and lse.
  bool wants_dbias = true;
  bool wants_dsinks = true;

  [[nodiscard]] bool packed() const { return !cu_seqlens_q.empty(); }
};

/// Whether dropout keeps the weight of a sequence's query `i` and key `j`.
bool dropout_keeps(double p, const Integers& seed, int sequence, int head, int i, int j);

struct Results {
  Array out, lse, dq, dk, dv;
  Array dbias, dsinks;  ///< Empty unless they are wanted.

  bool operator==(const Results&) const = default;
};

/// With `value` in each key that no query sees, and in each query that sees no key.
Inputs with_unseen_as(double value, Inputs inputs);

/// In fp64, or for fp64 inputs in long double.
Results exact_attention(const Inputs& inputs);

/// As a framework would compute it in `dtype`, one operation at a time: sums in the accumulator's
/// type, and every intermediate matrix rounded. ALiBi and the bias are added in the accumulator's
/// type, so that large ones do not slacken the bound. Its error is the measure of the library's.
Results plain_attention(const Inputs& inputs, DType dtype);

/// For 16-bit inputs, the most that rounding can move each element of out, dq, dk, dv and dbias.
/// NaN or infinity means no bound.
///
/// A flash kernel rounds the weights P, their gradient dS and each result to the inputs' dtype, and
/// takes delta = dout . out from the rounded output. These bounds let each of those roundings err
/// by a whole epsilon, twice what it can, and all in the same direction. tests/python/rounding.py
/// has the same bounds.
Results rounding_bounds(const Inputs& inputs, const Results& exact);

}  // namespace ioattn::testing
