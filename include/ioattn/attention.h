// The two passes of attention.
//
// Calls are thread-safe, allocate no tensor memory and never synchronise a GPU. A bad argument
// throws std::invalid_argument before anything is written; a failure of the GPU's driver or
// compiler throws std::runtime_error.
#pragma once

#include <cstddef>
#include <optional>
#include <span>

#include "ioattn/options.h"
#include "ioattn/plan.h"
#include "ioattn/resources.h"
#include "ioattn/tangents.h"
#include "ioattn/tensor.h"

namespace ioattn {

/// Query head h reads key and value head h / (heads / kv_heads). Outputs must not overlap each
/// other or an input. With packed sequences (Options::cu_seqlens_q), tensors have no batch axis.
struct ForwardTensors {
  ConstTensor q = {};  ///< (batch, queries, heads, dim)
  ConstTensor k = {};  ///< (batch, keys, kv_heads, dim)
  ConstTensor v = {};  ///< (batch, keys, kv_heads, v_dim)
  Tensor out = {};     ///< (batch, queries, heads, v_dim)
  Tensor lse = {};     ///< (batch, heads, queries) in accumulator_of(q.dtype); optional
  /// Like lse, and optional: what rounding took from it. backward() needs it where a row's scores
  /// are all huge, as under a bias of the dtype's lowest value, and for float32's last bits.
  Tensor lse_rest = {};
  /// Like lse, and optional: each row's largest visible score, or -inf. A sink does not count.
  Tensor max_scores = {};
  /// q, k and v may all be float8_e4m3. out is then float16 or bfloat16, and its dtype
  /// stands for q's in the options. A stored number stands for itself times its tensor's scale,
  /// which is positive, float32, and (batch, kv_heads), (kv_heads) or one value. It is 1 by
  /// default.
  ConstTensor q_scale = {};
  ConstTensor k_scale = {};
  ConstTensor v_scale = {};
};

/// `out` and `lse` may come from attention over more keys than `k` holds; the gradients are then
/// these keys' share. Each gradient has the shape and dtype of its tensor.
struct BackwardTensors {
  ConstTensor q = {};
  ConstTensor k = {};
  ConstTensor v = {};
  ConstTensor out = {};
  ConstTensor lse = {};
  ConstTensor dout = {};
  ConstTensor dlse = {};  ///< optional
  Tensor dq = {};
  Tensor dk = {};
  Tensor dv = {};
  ConstTensor lse_rest = {};  ///< optional
  /// Optional. It is summed over the axes on which the bias broadcasts, and is zero where nothing
  /// is visible. An axis of the bias with stride 0 and an extent above 1 is not summed. On the CPU,
  /// a bias of shape (heads, 1, 1) keeps at most `heads` threads busy with it.
  Tensor dbias = {};
  Tensor dsinks = {};  ///< optional
  /// Optional: an entry for each of score_mod's tensors. Those that are given are contiguous.
  std::span<const Tensor> dcaptured = {};
  /// With it, the pass writes each gradient's derivative along this direction, at a constant dout
  /// and dlse. That is a Hessian-vector product. It excludes dcaptured.
  std::optional<Tangents> along = std::nullopt;
};

/// Validates and plans a pass. The functions below each make such a plan and use it once.
Plan plan(const ForwardTensors& tensors, const Options& options = {});
Plan plan(const BackwardTensors& tensors, const Options& options = {});

/// The bytes of workspace that the call needs. They depend on the tensors' strides and alignment,
/// and on the CPU on the number of threads. They never depend on what a tensor holds. They are
/// linear in the lengths, but for room in proportion to a mask or dbias on a GPU.
std::size_t workspace_size(const ForwardTensors& tensors, const Options& options = {});
std::size_t workspace_size(const BackwardTensors& tensors, const Options& options = {});

/// out = softmax(scale q k^T) v. A query that sees no key gets out 0 and lse -inf, or its sink.
/// On the CPU, the number of threads changes no bit. One GPU call has at most 10^9 tiles.
void forward(const ForwardTensors& tensors, const Options& options, Workspace workspace,
             Stream stream = nullptr);

/// Overwrites the gradients. The options must be those of the forward pass.
void backward(const BackwardTensors& tensors, const Options& options, Workspace workspace,
              Stream stream = nullptr);

}  // namespace ioattn
