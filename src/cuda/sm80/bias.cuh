// A tile of the bias on its way through shared memory. Its rows are queries in either pass.
#pragma once

#include "cuda/common/scores.cuh"
#include "cuda/sm80/methods.cuh"

namespace ioattn::cuda::sm80 {

/// Gives the score hook one band's part of a tile. Its columns count from `first`.
template <Element kElement, class View>
struct SharedBias {
  View view;
  int first;

  [[nodiscard]] IOATTN_DEVICE Accumulator<16> block(int column, int lane) const {
    column += first;
    if constexpr (kElement == Element::fp32) {
      Accumulator<16> terms = {};
      terms.for_each([&](float& x, int r, int c) {
        const int across = column + column_offset(c / 2 * 2);
        const int row = thread_row(0, lane);
        const int own = thread_column(lane);
        x = View::kDown ? *view.template at<float>(own + c % 2, row, across, 8 * r)
                        : view.template at<ptx::Float2>(row, own, 8 * r, across)->values[c % 2];
      });
      return terms;
    } else {
      const auto [words] = Fragment<Role::left>::load(view, 0, column);
      return Accumulator<16>::unpack<kElement>({{{words[0], words[1], words[2], words[3]}}});
    }
  }
};

/// With `kBytes` of zero there is no tile, and each thread reads its own values.
template <KernelTraits kTraits, int kBytes, int kQueries, int kKeys, int kThreads>
class BiasTile {
 public:
  /// What the bias holds past the sequence's last query arrives as zeros.
  IOATTN_DEVICE void load(const rules::Broadcast& bias, const WarpTile<false>& at) {
    const i64 corner = bias.offset(at.sequence.number, at.head, at.query) + at.key;
    tile_.load({.data = static_cast<char*>(bias.data) + corner * kBytes,
                .row_stride = bias.row_stride * kBytes,
                .rows = at.sequence.visibility.queries - at.query,
                .row_bytes = min(bias.columns - at.key, kKeys) * kBytes});
  }

  IOATTN_DEVICE auto of_queries(int query) { return source(tile_.rows(query), 0); }
  IOATTN_DEVICE auto of_keys(int key, int query) { return source(tile_.columns(key), query); }

 private:
  static constexpr Element kElement = bias_element(kTraits.element, kTraits.features);

  template <class View>
  static IOATTN_DEVICE SharedBias<kElement, View> source(View view, int first) {
    return {view, first};
  }

  SharedTile<kElement, kQueries, kKeys, kThreads> tile_;
};

template <KernelTraits kTraits, int kQueries, int kKeys, int kThreads>
class BiasTile<kTraits, 0, kQueries, kKeys, kThreads> {
 public:
  static IOATTN_DEVICE void load(const rules::Broadcast& /*bias*/, const WarpTile<false>& /*at*/) {}
  static IOATTN_DEVICE GlobalBias of_queries(int /*query*/) { return {}; }
  static IOATTN_DEVICE GlobalBias of_keys(int /*key*/, int /*query*/) { return {}; }
};

}  // namespace ioattn::cuda::sm80
