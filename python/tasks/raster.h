// Square planes of pixels, and smooth shapes on them.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <numbers>
#include <vector>

namespace ioattn::tasks {

struct Pixel {
  int row, column;

  bool operator==(const Pixel&) const = default;
};

template <class T>
class Plane {
 public:
  explicit Plane(int side) : side_(side), values_(static_cast<std::size_t>(side) * side) {}

  [[nodiscard]] bool contains(Pixel at) const {
    return std::min(at.row, at.column) >= 0 && std::max(at.row, at.column) < side_;
  }
  T& operator[](Pixel at) { return values_[at.row * side_ + at.column]; }
  const T& operator[](Pixel at) const { return values_[at.row * side_ + at.column]; }
  [[nodiscard]] const std::vector<T>& values() const { return values_; }

 private:
  int side_;
  std::vector<T> values_;
};

/// The pixels from `first` to `last` in both directions.
struct Box {
  Pixel first, last;

  [[nodiscard]] Box grown(int by) const {
    return {{first.row - by, first.column - by}, {last.row + by, last.column + by}};
  }

  [[nodiscard]] Box within(int side) const {
    return {{std::max(first.row, 0), std::max(first.column, 0)},
            {std::min(last.row, side - 1), std::min(last.column, side - 1)}};
  }

  /// Stops at the first pixel for which `holds` is false.
  template <class Predicate>
  bool all(Predicate holds) const {
    for (int row = first.row; row <= last.row; ++row)
      for (int column = first.column; column <= last.column; ++column)
        if (!holds(Pixel{row, column})) return false;
    return true;
  }

  template <class Visit>
  void for_each(Visit visit) const {
    all([&](Pixel at) { return visit(at), true; });
  }
};

/// Lanczos's kernel of three lobes for halving, at distances of 0 to 5 fine pixels.
inline const std::array<float, 6> kHalving = [] {
  const auto sinc = [](double x) {
    return std::sin(std::numbers::pi * x) / (std::numbers::pi * x);
  };
  std::array<float, 6> weights = {0.5F};
  for (int i = 1; i < std::ssize(weights); ++i) weights[i] = sinc(i / 2.0) * sinc(i / 6.0) / 2;
  return weights;
}();

/// Draws a shape at twice the resolution, and calls put(pixel, ink) with its reduction, which is at
/// most 1. `covers(row, column)` tests a point, and fails outside `box`.
template <class Covers, class Put>
void draw_smooth(const Box& box, Covers covers, Put put) {
  constexpr int kReach = 5;
  const Box outer = box.grown((kReach + 1) / 2);
  const auto local = [&](Pixel at) {
    return Pixel{at.row - outer.first.row, at.column - outer.first.column};
  };
  const Box fine = {{2 * local(box.first).row, 2 * local(box.first).column},
                    {2 * local(box.last).row, 2 * local(box.last).column}};
  Plane<float> ink(std::max(local(outer.last).row, local(outer.last).column) + 1);
  fine.for_each([&](Pixel point) {
    if (!covers(outer.first.row + point.row / 2.0, outer.first.column + point.column / 2.0)) return;
    const Box reached = {{(point.row - kReach + 1) / 2, (point.column - kReach + 1) / 2},
                         {(point.row + kReach) / 2, (point.column + kReach) / 2}};
    reached.for_each([&](Pixel at) {
      ink[at] += kHalving[std::abs(2 * at.row - point.row)] *
                 kHalving[std::abs(2 * at.column - point.column)];
    });
  });
  outer.for_each([&](Pixel at) {
    if (ink[local(at)] > 0) put(at, std::min(ink[local(at)], 1.0F));
  });
}

}  // namespace ioattn::tasks
