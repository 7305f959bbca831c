// Turns the C interface's structs into those of C++, which then does all validation of a call.
#pragma once

#include <cstdint>
#include <forward_list>
#include <optional>
#include <span>
#include <vector>

#include "api/dlpack.h"
#include "ioattn/attention.h"
#include "ioattn/c_api.h"
#include "ioattn/cache.h"
#include "ioattn/merge.h"

namespace ioattn::c_api {

/// The spans in its results last as long as it does.
class Reader {
 public:
  explicit Reader(bool shapes_only) : shapes_only_(shapes_only) {}

  ForwardTensors read(const ioattn_forward_tensors* given);
  BackwardTensors read(const ioattn_backward_tensors* given);
  TangentTensors read(const ioattn_tangent_tensors* given);
  CacheTensors read(const ioattn_cache_tensors* given);
  MergeTensors read(const ioattn_merge_tensors* given);
  MergeBackwardTensors read(const ioattn_merge_backward_tensors* given);
  ClassifyTensors read(const ioattn_classify_tensors* given);

  /// Null gives the defaults.
  Options read(const ioattn_options* given);
  Function read(const ioattn_function* given, const char* name = "mask_mod");
  BlockMask read(const ioattn_block_mask* given, const char* name = "block_mask");

 private:
  using List = const ioattn_tensor* const*;

  std::optional<Tangents> read(const ioattn_tangents* given);
  Rotary read(const ioattn_rotary* given);

  /// `dtypes` is what an error asks for.
  Tensor tensor(const char* name, const ioattn_tensor* given, const char* dtypes = kFloats);
  Tensor optional(const char* name, const ioattn_tensor* given, const char* dtypes = kFloats);

  std::vector<ConstTensor> inputs(const char* name, List given, std::size_t count,
                                  const char* dtypes);
  std::span<const ConstTensor> parts(const char* name, List given, std::size_t count);
  std::span<const Tensor> gradients(const char* name, List given, std::size_t count);

  /// Returns an aligned address that no memory and no other stand-in has.
  void* stand_in();

  bool shapes_only_;
  std::uintptr_t stand_ins_ = 0;
  std::forward_list<std::vector<ConstTensor>> parts_;
  std::forward_list<std::vector<Tensor>> gradients_;
};

}  // namespace ioattn::c_api
