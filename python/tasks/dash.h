// One stroke of a Pathfinder image.
#pragma once

#include <algorithm>
#include <cmath>

#include "raster.h"

namespace ioattn::tasks {

/// The recipe rounds every coordinate up, so its paths drift down and to the right.
inline Pixel advance(Pixel from, double heading, double distance) {
  return {static_cast<int>(std::ceil(from.row + distance * std::sin(heading))),
          static_cast<int>(std::ceil(from.column + distance * std::cos(heading)))};
}

class Dash {
 public:
  Dash(Pixel from, double heading, int length, double thickness)
      : from_(from), half_width_(thickness / 2) {
    const Pixel twice = advance({0, 0}, heading, 2 * length);
    length_ = std::hypot(twice.row, twice.column) / 2;
    down_ = twice.row / (2 * length_);
    right_ = twice.column / (2 * length_);
    const Pixel to = {from.row + twice.row / 2, from.column + twice.column / 2};
    box_ = Box{{std::min(from.row, to.row), std::min(from.column, to.column)},
               {std::max(from.row, to.row), std::max(from.column, to.column)}}
               .grown(static_cast<int>(half_width_) + 1);
  }

  [[nodiscard]] const Box& box() const { return box_; }

  [[nodiscard]] bool covers(double row, double column) const {
    const auto [beyond, across] = offsets(row, column);
    return beyond < 0.25 && -half_width_ < across && across <= half_width_;
  }

  /// How much of a pixel lies within `margin` of the dash. It is 0 outside box().grown(margin).
  [[nodiscard]] float halo(Pixel at, int margin) const {
    const auto [beyond, across] = offsets(at.row, at.column);
    const double along = std::max(beyond - 0.25, 0.0);
    const double aside = std::max(std::abs(across) - half_width_, 0.0);
    return std::clamp(margin + 0.5 - std::sqrt(along * along + aside * aside), 0.0, 1.0);
  }

 private:
  struct Offsets {
    double beyond;  ///< the nearer end
    double across;  ///< the middle line
  };

  [[nodiscard]] Offsets offsets(double row, double column) const {
    const double y = row - from_.row;
    const double x = column - from_.column;
    const double along = y * down_ + x * right_;
    return {std::max(-along, along - length_), x * down_ - y * right_};
  }

  Pixel from_;
  double half_width_, length_, down_, right_;
  Box box_;
};

}  // namespace ioattn::tasks
