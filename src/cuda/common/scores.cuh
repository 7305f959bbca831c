// The score hook. Every GPU kernel turns its products q.k into scores through ScoreHook, so the
// options' order and roundings are written once, and a backward pass rebuilds the very same score:
//
//   apply()   softcap, ALiBi, bias and score_mod, with their derivatives
//   mask()    the replacement of hidden scores
//
// Kernels differ in how a thread's accumulator maps to scores, and say so by a `Map`:
//
//   positions()             the call's
//   sequence(), head(r)     those of the thread's row r
//   kOneHead                whether both rows always have the same head
//   kTransposed             whether the rows are keys
//   lane()                  the thread's lane, which the next three take
//   at(r, n, lane)          the ScoreIndex of the value n columns past the thread's first
//   has(r, n, lane)         whether tensors may be read at that index
//   distance(r, n, lane)    that value's query position minus its key position
#pragma once

#include "cuda/common/functions/score_mod.cuh"
#include "cuda/common/shown.cuh"

namespace ioattn::cuda {

template <Element kElement>
struct Math {
  static IOATTN_DEVICE float fma(float a, float b, float c) { return ptx::fma(a, b, c); }
  static IOATTN_DEVICE float abs(float x) { return ptx::abs(x); }
  static IOATTN_DEVICE float tanh(float x) {
    return kElement == Element::fp32 ? tanhf(x) : ptx::tanh(x);
  }
};

IOATTN_RULE Element bias_element(Element inputs, Features on) {
  return on.bias == 4 ? Element::fp32 : inputs;
}

/// Maps a tile whose rows are adjacent queries of one head or, with `kKeyRows`, adjacent keys.
template <bool kKeyRows>
class TileMap {
 public:
  static constexpr bool kOneHead = true;
  static constexpr bool kTransposed = kKeyRows;

  IOATTN_DEVICE TileMap(const rules::Positions& positions, const WarpTile<kKeyRows>& tile)
      : positions_(positions),
        tile_(tile),
        corner_(rules::Alibi<float>::at(0, positions, tile.sequence, tile.query, tile.key).corner) {
  }

  [[nodiscard]] IOATTN_DEVICE const rules::Positions& positions() const { return positions_; }
  [[nodiscard]] IOATTN_DEVICE const rules::Sequence& sequence() const { return tile_.sequence; }
  [[nodiscard]] IOATTN_DEVICE int head(int /*r*/) const { return tile_.head; }
  static IOATTN_DEVICE int lane() { return ptx::fresh_lane(); }

  [[nodiscard]] IOATTN_DEVICE ScoreIndex at(int r, int n, int lane) const {
    const int row = tile_.row() + thread_row(r, lane);
    const int column = tile_.column() + thread_column(lane) + n;
    return {sequence().number, tile_.head, kKeyRows ? column : row, kKeyRows ? row : column};
  }

  [[nodiscard]] IOATTN_DEVICE bool has(int r, int n, int lane) const {
    const ScoreIndex index = at(r, n, lane);
    const rules::Visibility lengths = sequence().visibility;
    return kKeyRows ? index.key < lengths.keys && index.query < lengths.queries
                    : index.query < lengths.queries && index.key < lengths.keys;
  }

  [[nodiscard]] IOATTN_DEVICE float distance(int r, int n, int lane) const {
    constexpr int kSign = kKeyRows ? -1 : 1;
    const auto own = static_cast<float>(kSign * (thread_row(0, lane) - thread_column(lane)));
    // The second row has the first one's distances, 8 columns on.
    return (corner_ + own) - static_cast<float>(kSign * (n - 8 * r));
  }

 private:
  const rules::Positions& positions_;
  WarpTile<kKeyRows> tile_;
  float corner_;
};

/// With this source of the bias, each thread reads its own values, which suits any strides. Other
/// sources have block(column, lane), which gives the tile's 16 columns from `column` on. Those that
/// are stages of a pipeline also have acquire() and release().
struct GlobalBias {};

/// Reads a tile's 16 columns from `column` on. Were `bias` a reference, its strides would put every
/// load behind a branch of its own.
template <Element kElement, class Map>
IOATTN_DEVICE Accumulator<16> read_bias(const rules::Broadcast bias, const Map& map, int column,
                                        int lane) {
  Accumulator<16> terms = {};
  terms.for_each([&](float& x, int r, int c) {
    const int n = column + column_offset(c);
    const auto [sequence, head, query, key] = map.at(r, n, lane);
    const i64 index = bias.offset(sequence, head, query, key);
    x = map.has(r, n, lane) ? load_number<kElement>(bias.data, index) : 0;
  });
  return terms;
}

/// A function that precedes the bias has no part in the bias's gradient.
enum class ScoreStage : char { before_bias, after_bias };

template <KernelTraits kTraits, class Map>
class ScoreHook {
 public:
  Map map;

  /// Starts the loads that depend only on the rows, so a kernel should construct it early.
  template <class... MapArguments>
  IOATTN_DEVICE ScoreHook(const ScoreParams& p, const MapArguments&... arguments)
      : map(arguments...), p_(p), heads_{function_of_row(0), function_of_row(1)} {
    if constexpr (kOn.alibi != 0) {
      const auto slope = [&](int r) {
        return number_of_head<kElement>(p.slopes, map.sequence().number, map.head(r)) *
               p.inverse_scale;
      };
      slopes_[0] = slope(0);
      slopes_[1] = Map::kOneHead ? slopes_[0] : slope(1);
    }
    if constexpr (Map::kOneHead && (kOn.score_mod & Features::kReadsTables) != 0)
      score_mod().prefetch();
  }

  /// Turns products into the x of ScoreParams. Each function that is more than a sum passes its
  /// derivative to chain(stage, derivative), where derivative(r, c) holds only during that call.
  template <int kColumns, class Bias, class Chain>
  IOATTN_DEVICE void apply(Accumulator<kColumns>& scores, const Bias& bias, Chain chain) const {
    apply_options(scores, bias, chain);
    if constexpr (kOn.score_mod != 0) {
      const auto function = score_mod();
      if constexpr ((kOn.score_mod & Features::kHasSlope) != 0) {
        function.with_slopes(scores, [&](const auto& slope) {
          differentiate(chain, ScoreStage::after_bias, slope);
        });
      }
      function.modify(scores);
    }
  }

  /// This is all of apply() that comes before score_mod.
  template <int kColumns, class Bias, class Chain>
  IOATTN_DEVICE void apply_options(Accumulator<kColumns>& scores, const Bias& bias,
                                   Chain chain) const {
    if constexpr (kOn.softcap != 0) {
      scores.for_each([&](float& x, int, int) { x = p_.softcap.squash<Math<kElement>>(x); });
      differentiate(chain, ScoreStage::before_bias, [&](int r, int c) {
        return rules::Softcap<float>::derivative<Math<kElement>>(scores.at(r, c));
      });
    }
    if constexpr (kOn.bias != 0) {
      add_alibi_and_bias(scores, bias);
    } else if constexpr (kOn.alibi != 0) {
      add_alibi(scores);
    }
  }

  [[nodiscard]] IOATTN_DEVICE TileScoreMod<kTraits, Map> score_mod() const {
    return {p_.function, map, heads_};
  }

  /// A forward pass needs no derivatives.
  template <int kColumns, class Bias = GlobalBias>
  IOATTN_DEVICE void apply(Accumulator<kColumns>& scores, const Bias& bias = {}) const {
    apply_options(scores, bias, [](ScoreStage, const auto&) {});
    if constexpr (kOn.score_mod != 0) score_mod().modify(scores);
  }

  /// Replaces the hidden scores by -inf. `masks` tests the positions, the dense mask, the block
  /// mask and mask_mod in the way that suits the kernel's layout. A kernel may skip this only for a
  /// tile that is wholly in sight, and whose cells are whole.
  template <int kColumns, class TileMasks>
  IOATTN_DEVICE void mask(Accumulator<kColumns>& scores, const TileMasks& masks) const {
    masks.hide_others(scores);
  }

 private:
  static constexpr Element kElement = kTraits.element;
  static constexpr Features kOn = kTraits.features;
  static_assert(sizeof(Features) == 13 * sizeof(int),
                "a new option that changes or hides scores must be applied by this hook");

  template <class Chain, class Derivative>
  static IOATTN_DEVICE void differentiate(Chain& chain, ScoreStage stage, Derivative derivative) {
    static_assert(kOn.nonlinear(), "the backward kernels would not have dP ready");
    chain(stage, derivative);
  }

  [[nodiscard]] IOATTN_DEVICE HeadScoreMod<kTraits> function_of_row(int r) const {
    return HeadScoreMod<kTraits>::of(p_.function, map.sequence().number, map.head(r));
  }

  [[nodiscard]] IOATTN_DEVICE float with_alibi(float x, int r, int n, int lane) const {
    if constexpr (kOn.alibi == 0) return x;
    return rules::Alibi<float>{slopes_[r]}.add_to<Math<kElement>>(x, map.distance(r, n, lane));
  }

  template <int kColumns>
  IOATTN_DEVICE void add_alibi(Accumulator<kColumns>& scores) const {
    const int lane = Map::lane();
    if (p_.factor != 1) scores.scale_rows({p_.factor, p_.factor});
    scores.for_each([&](float& x, int r, int c) { x = with_alibi(x, r, column_offset(c), lane); });
  }

  template <int kColumns, class Bias>
  IOATTN_DEVICE void add_alibi_and_bias(Accumulator<kColumns>& scores, const Bias& bias) const {
    constexpr bool kPipelined = requires { bias.acquire(); };
    if constexpr (kPipelined) bias.acquire();
    const int lane = Map::lane();
    IOATTN_UNROLL for (int column = 0; column < kColumns; column += 16) {
      block_of(bias, column, lane).for_each([&](float term, int r, int c) {
        float& x = scores.at(r, column / 4 + c);
        x = rules::biased<Math<kElement>>(x, p_.factor,
                                          with_alibi(term, r, column + column_offset(c), lane));
      });
    }
    if constexpr (kPipelined) bias.release();
  }

  template <class Bias>
  static IOATTN_DEVICE Accumulator<16> block_of(const Bias& bias, int column, int lane) {
    return bias.block(column, lane);
  }

  [[nodiscard]] IOATTN_DEVICE Accumulator<16> block_of(GlobalBias /*bias*/, int column,
                                                       int lane) const {
    return read_bias<bias_element(kElement, kOn)>(p_.bias, map, column, lane);
  }

  const ScoreParams& p_;
  HeadScoreMod<kTraits> heads_[2];
  float slopes_[2] = {};
};

template <KernelTraits kTraits, bool kKeyRows>
IOATTN_DEVICE ScoreHook<kTraits, TileMap<kKeyRows>> score_hook(const Weighting& p,
                                                               const WarpTile<kKeyRows>& tile) {
  return {p.scores, p.sequences.positions, tile};
}

}  // namespace ioattn::cuda
