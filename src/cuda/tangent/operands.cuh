// A block's operands in shared memory, and their products. All warps load and multiply.
#pragma once

#include "cuda/sm80/bias.cuh"
#include "cuda/sm80/warp_mma.cuh"
#include "cuda/sm90/tile.cuh"
#include "cuda/tangent/params.h"

namespace ioattn::cuda::tangent {

/// Waits for the whole block and all its copies, which an MMA of either kind may then read.
template <Tile kTile>
IOATTN_DEVICE void await_operands() {
  if constexpr (kTile.wgmma != 0) {
    ptx::finish_copies();
    ptx::fence_shared_for_async();
  }
  sm80::finish_copies();
}

template <KernelTraits kTraits, Method kMethod, Tile kTile>
class Operands {
 public:
  static constexpr Element kElement = kTraits.element;
  static constexpr bool kKeyRows = kTile.keeps_keys();
  using Corner = WarpTile<kKeyRows>;  ///< Here it places the block's whole tile of scores.
  using Scores = Accumulator<kTile.columns>;

  struct Shared {
    template <int kRows>
    using Rows = sm80::SharedTile<kElement, kRows, kTile.width, kTile.threads()>;

    Rows<kTile.rows()> kept[kTile.kept_tiles()];
    Rows<kTile.columns> streamed[kTile.streamed_tiles()];
  };
  static_assert(sizeof(Shared) == kTile.operand_bytes(kElement));

  IOATTN_DEVICE Operands(const Inputs& inputs, int group, Shared& shared)
      : inputs_(inputs), group_(group), shared_(shared) {}

  // Slices are loaded as they are needed, so for those the next two do nothing.
  IOATTN_DEVICE void load_kept(const Corner& at) {
    if constexpr (kSliced) return;
    IOATTN_UNROLL for (int i = 0; i < kTile.kept_tiles(); ++i)
      shared_.kept[i].load(region<kKeyRows>(i, at));
  }

  IOATTN_DEVICE void load_streamed(const Corner& at, int stage, const RowMarks& marks = {}) {
    if constexpr (kSliced) return;
    IOATTN_UNROLL for (int i = 0; i < kEachStage; ++i)
      streamed(i, stage).load(region<!kKeyRows>(i, at), marks);
  }

  /// Starts to multiply a query operand by a key operand over `kDim` columns. With `add`, the sums
  /// keep what they had.
  template <int kDim>
  IOATTN_DEVICE void multiply(Scores& sums, QueryOperand of_queries, KeyOperand of_keys,
                              const Corner& at, int stage, bool add = false) {
    const int kept = kKeyRows ? int{of_keys} : int{of_queries};
    const int other = kKeyRows ? int{of_queries} : int{of_keys};
    if constexpr (kTile.wgmma != 0) {
      const auto left = shared_.kept[kept].rows(warp_ / sm90::kGroupWarps * sm90::kGroupRows);
      const u32 changing_zero = stage / 2;
      sm90::start_mma<kElement, kDim>(sums, for_wgmma(left).afresh(changing_zero),
                                      for_wgmma(streamed(other, stage).rows()), add);
    } else {
      if (!add) sums.clear();
      if constexpr (kSliced) {
        multiply_slices<kDim>(sums, region<kKeyRows>(kept, at), region<!kKeyRows>(other, at));
      } else {
        Mma::template add<kDim>(as_band(sums), shared_.kept[kept].rows(warp_ * kWarpRows),
                                streamed(other, stage).rows());
      }
    }
  }

  /// Waits for the sums, which all but the latest `kPending` calls of multiply() must complete.
  template <int kPending>
  static IOATTN_DEVICE void finish(Scores& sums) {
    if constexpr (kTile.wgmma != 0) sm90::wgmma_wait<kPending>(sums);
  }

  /// Adds each of the first weights times the streamed operand that `which` names. Only slices need
  /// their first `column`, and the `marks` of the rows to leave out.
  template <int kColumns, int kCount>
  IOATTN_DEVICE void add_weighted(Accumulator<kColumns>& sums, Scores* weights,
                                  const int (&which)[kCount], const Corner& at, int stage,
                                  int column, const RowMarks& marks) {
    if constexpr (kTile.wgmma != 0) {
      Packed<kTile.columns> packed[kCount];
      IOATTN_UNROLL for (int i = 0; i < kCount; ++i)
        packed[i] = weights[i].template pack<kElement>();
      IOATTN_UNROLL for (auto& each : packed)
        sm90::fence_operand(each);
      IOATTN_UNROLL for (int i = 0; i < kCount; ++i) {
        sm90::start_mma<kElement, kTile.columns>(
            sums, packed[i], for_wgmma(streamed(which[i], stage).columns()), true);
      }
      IOATTN_UNROLL for (auto& each : packed)
        sm90::wgmma_wait<0>(sums, each);
    } else {
      IOATTN_UNROLL for (int i = 0; i < kCount; ++i) {
        auto& tile = streamed(which[i], stage);
        if constexpr (kSliced) {
          ptx::sync_block();
          tile.load(region<!kKeyRows>(which[i], at).template from_column<kElement>(column), marks);
          sm80::finish_copies();
        }
        Mma::template add<kTile.columns>(as_band(sums), as_band(weights[i]), tile.columns());
      }
    }
  }

  // The whole block calls the next two at its end, as they reuse a kept tile.

  /// Subtracts each row of a tensor, times the row's factor.
  template <int kColumns>
  IOATTN_DEVICE void subtract(Accumulator<kColumns>& result, const sm80::Region& rows,
                              const float (&factors)[2]) {
    await_operands<kTile>();
    shared_.kept[0].load(rows);
    sm80::finish_copies();
    const auto view = shared_.kept[0].rows(warp_ * kWarpRows);
    const sm80::SharedBias<kElement, decltype(view)> tile = {view, 0};
    IOATTN_UNROLL for (int column = 0; column < kColumns; column += 16) {
      tile.block(column, ptx::lane()).for_each([&](float x, int r, int c) {
        result.at(r, column / 4 + c) -= factors[r] * x;
      });
    }
  }

  template <int kColumns>
  IOATTN_DEVICE void store(Accumulator<kColumns>& result, const sm80::Region& to) {
    await_operands<kTile>();
    shared_.kept[0].rows(warp_ * kWarpRows).write(as_band(result));
    ptx::sync_block();
    shared_.kept[0].store(to);
  }

 private:
  static constexpr bool kSliced = kTile.sliced != 0;
  static constexpr int kEachStage = kTile.streamed_tiles() / 2;
  using Mma = sm80::WarpMma<kElement, kMethod, kKeyRows>;

  IOATTN_DEVICE auto& streamed(int operand, int stage) {
    return shared_.streamed[kSliced ? 0 : stage * kEachStage + operand];
  }

  template <bool kOfKeys>
  [[nodiscard]] IOATTN_DEVICE sm80::Region region(int operand, const Corner& at) const {
    return kOfKeys ? sm80::keys_in(inputs_.of_keys[operand], at.sequence, at.head / group_, at.key)
                   : sm80::queries_in(inputs_.of_queries[operand], at.sequence, at.head, at.query);
  }

  template <int kDim>
  IOATTN_DEVICE void multiply_slices(Scores& sums, const sm80::Region& kept,
                                     const sm80::Region& other) {
    if constexpr (kTile.sums_as_cluster != 0 && kDim > kBlockColumns) {
      multiply_slices<kBlockColumns>(sums, kept, other);
      Scores rest = {};
      multiply_slices<kDim - kBlockColumns>(rest, kept.from_column<kElement>(kBlockColumns),
                                            other.from_column<kElement>(kBlockColumns));
      sums.add(rest);
    } else {
      Mma::template add_slices<kDim>(as_band(sums),
                                     sm80::Streamed{shared_.kept[0], kept, warp_ * kWarpRows},
                                     sm80::Streamed{shared_.streamed[0], other, 0});
    }
  }

  template <int kColumns>
  static IOATTN_DEVICE auto& as_band(Accumulator<kColumns>& sums) {
    return reinterpret_cast<Accumulator<kColumns>(&)[1]>(sums);
  }

  /// Both families permute a panel's vectors in the same way.
  template <int kRows, bool kDown>
  static IOATTN_DEVICE sm90::Operand<kRows * sm90::kRowBytes, kDown> for_wgmma(
      const sm80::View<kElement, kRows, kDown>& view) {
    return {ptx::Descriptor::at(ptx::shared_address(view.bytes) + view.row * sm90::kRowBytes,
                                kDown ? kRows * sm90::kRowBytes : 16)};
  }

  const Inputs& inputs_;
  int group_;
  Shared& shared_;
  int warp_ = ptx::warp();
};

}  // namespace ioattn::cuda::tangent
