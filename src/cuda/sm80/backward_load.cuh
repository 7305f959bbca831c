// The backward kernel's shared memory: the work tile that a block takes, its steps, and their
// loads.
#pragma once

#include "cuda/common/scheduler.cuh"
#include "cuda/sm80/bias.cuh"

namespace ioattn::cuda::sm80 {

struct BackwardWorkTile : WorkTile {
  Share share;
  int slice;
};

/// A step takes one head's tile of queries.
struct Step : rules::Visited {
  int head;
};

template <KernelTraits kTraits, BackwardTile kTile>
struct BackwardShared {
  static constexpr Element kElement = kTraits.element;
  template <int kRows, int kColumns>
  using Tile = SharedTile<kElement, kRows, kColumns, kTile.threads()>;

  Tile<kTile.keys, kTile.width> k, v;  ///< The epilogue reuses them for dK and dV.
  Tile<kTile.queries, kTile.width> q[kTile.stages], dout[kTile.stages];
  Tile<kTile.keys, 2 * kTile.queries> exchange;  ///< It holds P^T, and beside it dS^T.
  [[no_unique_address]] BiasTile<kTraits, kTile.bias, kTile.queries, kTile.keys, kTile.threads()>
      bias;
  Statistics<kElement, kTile.queries> statistics[kTile.stages];
  BackwardWorkTile work;
};

template <KernelTraits kTraits, BackwardTile kTile, bool kOrdered>
class BackwardLoader {
 public:
  using Shared = BackwardShared<kTraits, kTile>;
  static_assert(sizeof(Shared) == kTile.shared_bytes(kTraits.element));

  IOATTN_DEVICE explicit BackwardLoader(const BackwardParams& p) : p_(p), scheduler_(p) {}

  /// Work tiles that wait for earlier ones come from a counter, as blocks may start in any order.
  [[nodiscard]] IOATTN_DEVICE bool take_work_tile() {
    if (threadIdx.x == 0) {
      const u32 number = kOrdered ? ptx::fetch_and_add(p_.schedule.counter, 1) : blockIdx.x;
      const auto place = p_.schedule.tiling.at(p_.sequences, number / kSlices, scheduler_.heavy());
      const int tile = place.rank < 0 ? -1 : scheduler_.tile_at(place);
      shared().work = {{place.sequence, place.head, tile},
                       scheduler_.share_of(place, tile),
                       static_cast<int>(number % kSlices)};
    }
    ptx::sync_block();
    work_ = shared().work;
    return work_.tile >= 0;
  }

  static IOATTN_DEVICE Shared& shared() { return ptx::shared_memory<Shared>(); }

  /// The whole block takes a work tile that each thread knows.
  IOATTN_DEVICE void set_work_tile(const BackwardWorkTile& work) {
    work_ = work;
    if constexpr (ptx::kCodePath < 80) {
      ptx::sync_block();
      if (threadIdx.x == 0) shared().work = work;
      ptx::sync_block();
    }
  }

  /// Turing's copies pass through registers, which leaves none for the work tile.
  [[nodiscard]] IOATTN_DEVICE const BackwardWorkTile& work() const {
    return ptx::kCodePath < 80 ? shared().work : work_;
  }
  [[nodiscard]] IOATTN_DEVICE int slice() const { return kSlices > 1 ? work().slice : 0; }

  [[nodiscard]] IOATTN_DEVICE Step first_step() const {
    return next_after({{.tile = rules::kMaxLength}, work().share.first_head});
  }

  /// Tiles go last to first: under a causal mask all of a head's work tiles then start on the same
  /// one.
  [[nodiscard]] IOATTN_DEVICE Step next_after(Step step) const {
    Step next = {scheduler_.query_tiles(work(), step.head).last_before(step.tile), step.head};
    IOATTN_NO_UNROLL while (next.tile < 0 && ++next.head < work().share.first_head + p_.group)
      next = {scheduler_.query_tiles(work(), next.head).last_before(rules::kMaxLength), next.head};
    return next;
  }

  /// Returns the step's index in QueryTiles.
  [[nodiscard]] IOATTN_DEVICE int index_of(const Step& step) const {
    return scheduler_.index_of(work(), step.head, step.tile);
  }

  /// Returns the last tile of keys to add to the step's dQ before this one, or -1.
  [[nodiscard]] IOATTN_DEVICE int predecessor(const Step& step) const {
    return scheduler_.earlier_key_tiles(work(), step.head, step.tile).last_before(work().tile).tile;
  }

  [[nodiscard]] IOATTN_DEVICE Region keys(const Matrix& tensor) const {
    return keys_in(tensor, work().sequence, work().share.kv_head, work().tile * kTile.keys);
  }

  [[nodiscard]] IOATTN_DEVICE Region queries(const Matrix& tensor, const Step& step) const {
    return queries_in(tensor, work().sequence, step.head, step.tile * kTile.queries);
  }

  [[nodiscard]] IOATTN_DEVICE RowMarks key_marks() const {
    return marks_of<kTraits.features, kTile.keys>(p_.unseen, work().sequence, work().share.kv_head,
                                                  work().tile * kTile.keys);
  }

  [[nodiscard]] IOATTN_DEVICE RowMarks query_marks(const Step& step) const {
    if (kTraits.features.guards == 0) return {};
    return p_.query_tiles.marks_of(index_of(step), kTile.queries);
  }

  [[nodiscard]] IOATTN_DEVICE Region own_slice(const Region& region) const {
    return region.from_column<kTraits.element>(slice() * kTile.width);
  }

  /// Where the dims are sliced, V is not needed again.
  IOATTN_DEVICE void load_keys(const RowMarks& marks) const {
    shared().k.template load<kDim>(own_slice(keys(p_.k)), marks);
    if constexpr (kSlices == 1) shared().v.template load<kVDim>(keys(p_.v), marks);
  }

  IOATTN_DEVICE void load_bias(const Step& step) const {
    if (step.tile < 0) return;
    shared().bias.load(p_.scores.bias, {work().sequence, step.head, step.tile * kTile.queries,
                                        work().tile * kTile.keys});
  }

  IOATTN_DEVICE void load_step(const Step& step, int stage) const {
    const RowMarks marks = query_marks(step);
    shared().q[stage].template load<kDim>(own_slice(queries(p_.q, step)), marks);
    shared().dout[stage].template load<kVDim>(own_slice(queries(p_.dout, step)), marks);
    auto* to = reinterpret_cast<char*>(&shared().statistics[stage]);
    const auto& statistics =
        p_.query_tiles.statistics_of<kTraits.element, kTile.queries>(index_of(step));
    const u32 byte = threadIdx.x * Vec16B::kBytes;
    static_assert(sizeof(statistics) <= kTile.threads() * Vec16B::kBytes);
    if (byte < sizeof(statistics))
      start_copy(to + byte, reinterpret_cast<const char*>(&statistics) + byte, true);
  }

 protected:
  static constexpr int kSlices = kTile.slices(kTraits);
  // What a tile holds past these reaches only columns that are never stored.
  static constexpr int kDim = min(kTraits.dim, kTile.width);
  static constexpr int kVDim = min(kTraits.v_dim, kTile.width);

  const BackwardParams& p_;
  BackwardWorkTile work_;
  BackwardScheduler<kTraits.features, kTile.queries, kTile.keys> scheduler_;
};

}  // namespace ioattn::cuda::sm80
