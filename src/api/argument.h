// The checks that any tensor argument must pass, whatever it stands for.
#pragma once

#include <array>
#include <initializer_list>
#include <string>
#include <utility>
#include <vector>

#include "ioattn/tensor.h"
#include "problem/problem.h"

namespace ioattn {

/// The axes of a View.
enum class Axis : std::uint8_t { batch, row, head, column };

/// What a tensor's axes mean. Those of a View that it lacks have one element.
struct Axes {
  const char* names;
  std::size_t rank;
  std::array<Axis, 4> order;
  std::size_t least_rank = rank;  ///< Leading axes may be left out, down to this many.
};

namespace axes {
using enum Axis;
inline constexpr Axes kRows = {"(batch, length, heads, dim)", 4, {batch, row, head, column}};
inline constexpr Axes kStatistics = {"(batch, heads, queries)", 3, {batch, head, row}};
inline constexpr Axes kScores = {"(batch, heads, queries, keys)", 4, {batch, head, row, column}};
inline constexpr Axes kPackedRows = {"(tokens, heads, dim)", 3, {row, head, column}};
inline constexpr Axes kPackedStatistics = {"(heads, tokens)", 2, {head, row}};
inline constexpr Axes kPackedScores = {"(heads, query tokens, key tokens)", 3, {head, row, column}};
inline constexpr Axes kBlocks = {
    "(batch, heads, query blocks, key blocks)", 4, {batch, head, row, column}, 2};
inline constexpr Axes kBroadcast = {kScores.names, 4, kScores.order, 0};
inline constexpr Axes kSlopes = {"(batch, heads)", 2, {batch, head}, 1};
inline constexpr Axes kHeads = {"(heads)", 1, {head}};
inline constexpr Axes kScales = {"(batch, kv_heads)", 2, {batch, head}, 0};
inline constexpr Axes kDrafts = {"(batch, queries, queries)", 3, {batch, row, column}, 0};
inline constexpr Axes kCache = {"(rows, capacity, heads, dim)", 4, kRows.order};
inline constexpr Axes kPages = {"(pages, page size, heads, dim)", 4, kRows.order};
inline constexpr Axes kPageTable = {"(rows, pages in a row)", 2, {batch, column}};
inline constexpr Axes kAngles = {"(positions, pairs)", 2, {row, column}};
inline constexpr Axes kVector = {"(entries)", 1, {row}};
inline constexpr Axes kScalar = {"()", 0, {}};
}  // namespace axes

/// A View's extents, in the order of Axis.
using Extents = std::array<i64, 4>;

Dims contiguous_strides(const Dims& shape);

class Argument {
 public:
  /// Checks the rank, and that the tensor describes addressable memory.
  Argument(const char* name, const ConstTensor& tensor, const Axes& axes);

  /// Throws std::invalid_argument with the argument's name before `complaint`.
  [[noreturn]] void reject(const std::string& complaint) const;
  [[noreturn]] void reject_shape(const std::string& requirement) const;

  [[nodiscard]] i64 size(Axis axis) const { return extents_[static_cast<int>(axis)]; }

  /// The size of an axis, which must lie between `least` and `most`.
  int extent(Axis axis, const char* meaning, int least = 0, int most = rules::kMaxLength) const;

  /// `model` names the tensor that sets the dtype and the device.
  void expect(const Extents& extents, DType dtype, Device device, const char* model = "q") const;
  void expect_device(Device device, const char* model = "q") const;
  void expect_dtype(std::initializer_list<DType> allowed) const;

  /// For an output: its elements are distinct.
  void expect_writable() const;

  [[nodiscard]] View view() const;
  [[nodiscard]] const char* name() const { return name_; }
  [[nodiscard]] const Axes& axes() const { return *axes_; }
  [[nodiscard]] const ConstTensor& tensor() const { return tensor_; }
  [[nodiscard]] bool empty() const;

 private:
  const char* name_;
  ConstTensor tensor_;  // Its strides are always filled in.
  const Axes* axes_;
  Extents extents_ = {1, 1, 1, 1};
  Extents strides_ = {};
};

/// Whether `values` is a view of the first channels of `keys`. Their other extents are equal.
bool is_latent(const Argument& keys, const Argument& values);

/// Where a call's tensors start, so that an output can be refused if it is one of the others.
class Memory {
 public:
  Memory() { tensors_.reserve(kUsualCount); }

  void note(const char* name, const ConstTensor& tensor);
  View read(const Argument& input);

  /// Inputs must be noted first.
  View write(const Argument& output);

 private:
  static constexpr std::size_t kUsualCount = 16;

  std::vector<std::pair<const char*, const void*>> tensors_;
};

}  // namespace ioattn
