// For each struct that kernels take, the members that can point into the workspace. See Relocator.
#pragma once

#include "cuda/common/functions/params.h"
#include "problem/plan.h"

namespace ioattn {

inline void relocate(rules::Broadcast& x, const Relocator& to) { to.update(x.data); }
inline void relocate(rules::Sequences& x, const Relocator& to) { to.update(x.key_counts.data); }
inline void relocate(rules::Tiling& x, const Relocator& to) { to.update(x.packed); }
inline void relocate(rules::MaskBits& x, const Relocator& to) {
  to.update(x.words.entries, x.bits.entries);
}
inline void relocate(rules::FunctionCells& x, const Relocator& to) {
  to.update(x.words, x.stored, x.bits, x.arguments);
}
inline void relocate(rules::SideMasks& x, const Relocator& to) { to.update(x.dense, x.function); }
inline void relocate(rules::MaskSide&, const Relocator&) {}

namespace cuda {

/// Wraps a parameter for LaunchList::add, if it needs only relocation at run time.
template <class Params>
auto relocated(const Params& params) {
  return [params](const Relocator& to) { return to(params); };
}

inline void relocate(Rows& x, const Relocator& to) { to.update(x.data); }
inline void relocate(Elements& x, const Relocator& to) { to.update(x.rows); }
inline void relocate(InputRows& x, const Relocator& to) { to.update(x.rows); }
inline void relocate(UnseenKeys& x, const Relocator& to) { to.update(x.words); }
inline void relocate(Schedule& x, const Relocator& to) { to.update(x.tiling, x.counter); }
inline void relocate(QueryTiles& x, const Relocator& to) {
  to.update(x.statistics, x.lse_rests, x.dq, x.blind, x.dq_semaphores, x.tiling);
}
inline void relocate(Line& x, const Relocator& to) { to.update(x.data); }
inline void relocate(ScoreModParams& x, const Relocator& to) {
  if (x.arguments != nullptr) to.update(x.arguments, x.lines[0], x.lines[1], x.lines[2]);
}
inline void relocate(ScoreParams& x, const Relocator& to) { to.update(x.bias, x.function); }
inline void relocate(CapturedSums::Tensor& x, const Relocator& to) { to.update(x.data); }
inline void relocate(CapturedSums& x, const Relocator& to) {
  to.update(x.lines[0], x.lines[1], x.lines[2], x.fault);
  for (CapturedSums::Tensor& tensor : x.tensors) to.update(tensor);
}

inline void relocate(CopyParams& x, const Relocator& to) { to.update(x.from, x.to); }
inline void relocate(ReduceParams& x, const Relocator& to) { to.update(x.from); }
inline void relocate(UploadParams& x, const Relocator& to) { to.update(x.to); }
inline void relocate(MergeParams& x, const Relocator& to) { to.update(x.parts); }
inline void relocate(DropoutMaskParams&, const Relocator&) {}
inline void relocate(OrderParams&, const Relocator&) {}
inline void relocate(UnseenKeyParams& x, const Relocator& to) {
  to.update(x.marks, x.served, x.k, x.v);
}
inline void relocate(PackMaskParams& x, const Relocator& to) {
  to.update(x.dense, x.key_counts, x.counter, x.unseen);
}
inline void relocate(PackParams& x, const Relocator& to) {
  to.update(x.lists[0], x.lists[1], x.counter, x.served, x.surveys);
}
inline void relocate(TabulateParams& x, const Relocator& to) {
  to.update(x.served, x.function, x.captured);
}
inline void relocate(RoundSumsParams& x, const Relocator& to) { to.update(x.sums, x.fault); }
inline void relocate(ClassifyParams& x, const Relocator& to) {
  to.update(x.cells, x.served, x.column_bounds, x.counter, x.unseen);
}
inline void relocate(ClassifyBlocksParams& x, const Relocator& to) { to.update(x.cells); }

inline void relocate(EightBitScales& x, const Relocator& to) { to.update(x.of_rows, x.of_tiles); }
inline void relocate(CommonForward& x, const Relocator& to) {
  to.update(x.sequences, x.scores, x.schedule, x.masks, x.unseen, x.lse, x.lse_rest, x.runs.served,
            x.scales);
}
inline void relocate(RowInputs& x, const Relocator& to) {
  to.update(x.q, x.out, x.dout, x.deltas, x.sink_terms);
}
inline void relocate(PrepareParams& x, const Relocator& to) {
  to.update(static_cast<RowInputs&>(x), x.query_tiles, x.counter);
}
inline void relocate(CommonBackward& x, const Relocator& to) {
  to.update(x.sequences, x.scores, x.schedule, x.query_tiles, x.by_query, x.by_key, x.unseen);
}
inline void relocate(FinishParams& x, const Relocator& to) { to.update(x.dq, x.query_tiles); }
inline void relocate(SumSplitsParams::Gradient& x, const Relocator& to) { to.update(x.from, x.to); }
inline void relocate(SumSplitsParams& x, const Relocator& to) {
  to.update(x.gradients[0], x.gradients[1]);
}
inline void relocate(CommonBiasGradient& x, const Relocator& to) {
  to.update(x.scores, x.work_tiles.sums, x.masks, x.lse, x.lse_rest, x.deltas, x.served,
            x.captured);
}

}  // namespace cuda
}  // namespace ioattn
