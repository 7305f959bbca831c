// Kernels move 16 aligned bytes at a time. A tensor laid out otherwise goes through the workspace.
#pragma once

#include <utility>
#include <vector>

#include "cuda/launch/copy.h"
#include "problem/arena.h"

namespace ioattn::cuda {

inline constexpr int kAccessBytes = 16;

bool readable_in_place(const Array& tensor);

/// Tells whether the tensor is readable in place, and its rows also end on 16 bytes.
bool in_whole_vecs(const Array& tensor);

/// Takes room for a tensor like this in the workspace, with its rows padded to whole Vec16B.
Array take_padded(Array tensor, Arena& arena);

/// Tells whether there is a bias that kernels can load in tiles, if need be after stage_bias().
bool has_tiled_bias(const Problem& problem);

/// Returns such a bias, or else appends a copy of it and returns that.
rules::Broadcast stage_bias(const Problem& problem, bool has_tma, LaunchList& launches);

class Staging {
 public:
  /// Only TMA can end a row of an input within 16 bytes. Otherwise such rows are padded with zeros.
  Staging(LaunchList& launches, bool has_tma) : launches_(&launches), has_tma_(has_tma) {}

  /// These return what the kernels should use, which is the tensor itself where it can be. An
  /// input's copy is appended at once, and an output's by copy_outputs().
  Array input(const Array& tensor);
  Array output(const Array& tensor);

  /// This is input(), except that a row which repeats is copied for each. Where all blocks stream
  /// one row, they queue at its line of the L2 cache.
  Array input_with_own_rows(const Array& tensor);

  void copy_outputs() const;

 private:
  LaunchList* launches_;
  bool has_tma_;
  std::vector<std::pair<Array, Array>> outputs_;  ///< Each pair is a stand-in and its tensor.
};

}  // namespace ioattn::cuda
