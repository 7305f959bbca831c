// score_mod on a thread's scores. scores.cuh describes the `Map`.
#pragma once

#include "cuda/common/fragment.cuh"
#include "cuda/common/functions/function.cuh"

namespace ioattn::cuda {

/// Calls visit(r, c, the tile's value there). A `kRolled` loop keeps the code short, and takes a
/// copy of each row through local memory, which the kernel's own accumulators must stay out of.
template <bool kRolled, int kColumns, class Visit>
IOATTN_DEVICE void for_each_score(Visit visit, Accumulator<kColumns>& tile) {
  constexpr int kCount = Accumulator<kColumns>::kThreadColumns;
  IOATTN_UNROLL for (int r = 0; r < 2; ++r) {
    float row[kCount];
    IOATTN_UNROLL for (int c = 0; c < kCount; ++c)
      row[c] = tile.at(r, c);
    IOATTN_UNROLL_BY(kRolled ? 1 : kCount)
    for (int c = 0; c < kCount; ++c) visit(r, c, row[c]);
    IOATTN_UNROLL for (int c = 0; c < kCount; ++c)
      tile.at(r, c) = row[c];
  }
}

/// Holds the function's core, and its derivative, for one head of one sequence.
template <KernelTraits kTraits>
struct HeadScoreMod {
  using Function = ScoreMod<kTraits.features.score_mod != 0>;
  static constexpr bool kApproximate = kTraits.element != Element::fp32;

  decltype(Function::template value<kApproximate>({})) value;
  decltype(Function::template slope<kApproximate>({})) slope;

  static IOATTN_DEVICE HeadScoreMod of(const ScoreModParams& params, int sequence, int head) {
    const Point p = {.arguments = params.arguments, .batch = sequence, .head = head};
    return {Function::template value<kApproximate>(p), Function::template slope<kApproximate>(p)};
  }
};

/// A tile of one head reads the function's parts from their tables. The decoding kernel has so few
/// scores for each key that it computes them.
template <KernelTraits kTraits, class Map>
class TileScoreMod {
 public:
  using Head = HeadScoreMod<kTraits>;
  using Function = Head::Function;

  /// Each of the thread's rows has its entry in `heads`.
  IOATTN_DEVICE TileScoreMod(const ScoreModParams& p, const Map& map, const Head (&heads)[2])
      : p_(p), map_(map), heads_(heads) {}

  /// Starts to load the entries of this tile and of the next, which lies to one side of it.
  IOATTN_DEVICE void prefetch() const {
    constexpr int kReach = 144;
    for_each_part<Function>([&]<class Part>(Part, Axis axis) {
      constexpr int kBytes = Part::Type::kBytes;
      const bool of_rows = axis == (Map::kTransposed ? kKeyAxis : kQueryAxis);
      if (Part::Type::kEmpty || of_rows) return;
      const auto* first = corner<Part>(axis, 0) - kReach * kBytes;
      if (lane_ * ptx::kLineBytes < 2 * kReach * kBytes + ptx::kLineBytes)
        ptx::prefetch(first + lane_ * ptx::kLineBytes);
    });
  }

  /// Returns use(point, the three parts' values) for the thread's value at (r, c).
  template <class Use>
  IOATTN_DEVICE auto with_inputs(int r, int c, Use use) const {
    const int n = column_offset(c);
    const auto [sequence, head, query, key] = map_.at(r, n, lane_);
    Point p = point_at(p_.arguments, map_.positions(), map_.sequence(), head, query, key);
    p.distance = map_.distance(r, n, lane_);
    const auto values = [&]<class Part>(Part, Axis axis) {
      if constexpr (!Map::kOneHead || Part::Type::kEmpty) {
        return Part::at(p);
      } else {
        const int step = Map::kTransposed ? Line::step(axis, n, 8 * r) : Line::step(axis, 8 * r, n);
        return Part::Type::load(corner<Part>(axis, lane_), step);
      }
    };
    return use(p, values(typename Function::Query{}, kQueryAxis),
               values(typename Function::Key{}, kKeyAxis),
               values(typename Function::Distance{}, kDistanceAxis));
  }

  template <int kColumns>
  IOATTN_DEVICE void modify(Accumulator<kColumns>& scores) const {
    static_assert(2 * kColumns <= Line::kPadding, "a pass may step one tile past its last");
    const auto visit = [&](int r, int c, float& x) {
      const float modified =
          with_inputs(r, c, [&](const auto&... inputs) { return heads_[r].value(inputs..., x); });
      x = kTraits.features.bias != 0 && x == -ptx::infinity() ? x : modified;
    };
    for_each_score<kRolled, kColumns>(visit, scores);
  }

  /// Calls use(slope), where slope(r, c) is the derivative at the scores as they are now.
  template <int kColumns, class Use>
  IOATTN_DEVICE void with_slopes(Accumulator<kColumns>& scores, Use use) const {
    const auto slope = [&](int r, int c, float x) {
      return with_inputs(r, c,
                         [&](const auto&... inputs) { return heads_[r].slope(inputs..., x); });
    };
    if constexpr (kRolled) {
      Accumulator<kColumns> slopes = scores;
      for_each_score<true, kColumns>([&](int r, int c, float& x) { x = slope(r, c, x); }, slopes);
      use([&](int r, int c) { return slopes.at(r, c); });
    } else {
      use([&](int r, int c) { return slope(r, c, scores.at(r, c)); });
    }
  }

  /// Finds the first two derivatives at the scores, for a tile of one head.
  template <int kColumns>
  IOATTN_DEVICE void differentiate_twice(const Accumulator<kColumns>& scores,
                                         Accumulator<kColumns>& slopes,
                                         Accumulator<kColumns>& curvatures) const {
    const auto evaluate = [&](const auto& core, Accumulator<kColumns>& results) {
      const auto visit = [&](int r, int c, float& x) {
        x = with_inputs(r, c, [&](const auto&... inputs) { return core(inputs..., x); });
      };
      results = scores;
      for_each_score<kRolled, kColumns>(visit, results);
    };
    const Point head = {p_.arguments, map_.sequence().number, map_.head(0)};
    evaluate(heads_[0].slope, slopes);
    evaluate(Function::template curvature<Head::kApproximate>(head), curvatures);
  }

 private:
  static constexpr bool kRolled = Map::kOneHead
                                      ? (kTraits.features.score_mod & Features::kCostly) != 0
                                      : Function::kCostlyWithParts;

  /// Returns the entry for a lane's first value.
  template <class Part>
  [[nodiscard]] IOATTN_DEVICE const char* corner(Axis axis, int lane) const {
    const Line& line = p_.lines[axis];
    const auto [sequence, head, query, key] = map_.at(0, 0, lane);
    const i64 index = line.origin(axis, map_.sequence(), head) + Line::step(axis, query, key);
    return static_cast<const char*>(line.data) + index * Part::Type::kBytes;
  }

  const ScoreModParams& p_;
  const Map& map_;
  const Head (&heads_)[2];
  int lane_ = Map::lane();
};

}  // namespace ioattn::cuda
