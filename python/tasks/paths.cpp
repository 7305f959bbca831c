#include "paths.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <optional>

namespace ioattn::tasks {
namespace {

constexpr double kPi = std::numbers::pi;
constexpr int kDashTries = 3, kDistractorTries = 5;
constexpr float kFree = 0.3F;  ///< A path may start where the occupancy is at most this.
constexpr float kCollision = 1.8F;

struct Spoke {
  Pixel offset;
  double heading;
};

/// The distinct pixels of a circle about the origin.
std::vector<Spoke> ring_of(int radius) {
  std::vector<Spoke> ring;
  for (int arc = 0; arc < 2 * kPi * radius; ++arc) {
    const double angle = static_cast<double>(arc) / radius;
    const Pixel offset = {static_cast<int>(std::floor(radius * std::sin(angle))),
                          static_cast<int>(std::floor(radius * std::cos(angle)))};
    if (std::ranges::count(ring, offset, &Spoke::offset) == 0)
      ring.push_back({offset, std::atan2(offset.row, offset.column)});
  }
  return ring;
}

/// Holds the space that paths have taken. A path's newest dash is not in it yet, so that the next
/// one may come close.
class Grower {
 public:
  Grower(const Style& style, int margin, Random& random)
      : style_(style),
        margin_(margin),
        random_(random),
        ring_(ring_of(style.dash_length + margin)),
        occupancy_(style.side) {
    whole().for_each([&](Pixel at) { occupancy_[at] = is_inside(at, style.padding) ? 0 : 1; });
  }

  /// They grow in turns. It fails if either gets stuck.
  std::optional<std::vector<Path>> long_paths() {
    const std::optional<Path> first = start_anywhere(2 * style_.start_distance);
    if (!first) return std::nullopt;
    const double direction = any_heading();
    const auto offset = [&](double share) {
      return static_cast<int>(std::lround(style_.start_distance * share));
    };
    const Pixel beside = {first->start.row + offset(std::sin(direction)),
                          first->start.column + offset(std::cos(direction))};
    std::vector<Path> paths = {*first, start_at(beside, any_heading())};
    for (int i = 1; i < style_.dashes; ++i)
      if (!extend(paths[0]) || !extend(paths[1])) return std::nullopt;
    occupy(paths[1].dashes.back());  // The recipe leaves the other's last dash unprotected.
    return paths;
  }

  std::optional<Path> distractor() {
    const Plane<float> before = occupancy_;
    std::optional<Path> path = start_anywhere(1);
    for (int i = 1; path && i < style_.distractor_dashes; ++i)
      if (!extend(*path)) path.reset();
    if (path) {
      occupy(path->dashes.back());
    } else {
      occupancy_ = before;
    }
    return path;
  }

 private:
  struct Candidate {
    Pixel end;
    double heading, total_weight;
  };

  [[nodiscard]] Box whole() const { return {{0, 0}, {style_.side - 1, style_.side - 1}}; }

  [[nodiscard]] bool is_inside(Pixel at, int border) const {
    return std::min(at.row, at.column) >= border &&
           std::max(at.row, at.column) < style_.side - border;
  }

  [[nodiscard]] Box halo_box(const Dash& dash) const {
    return dash.box().grown(margin_).within(style_.side);
  }

  double any_heading() { return random_.between(-180, 179) * kPi / 180; }

  [[nodiscard]] Path start_at(Pixel start, double heading) const {
    const int length = style_.dash_length;
    const Pixel end = advance(start, heading, length);
    return {.dashes = {Dash(start, heading, length, style_.thickness)},
            .start = start,
            .end = end,
            .pivot = advance(end, heading - kPi, length + margin_),
            .heading = heading};
  }

  /// Draws uniformly among the places where the halo is free and `border` from every edge.
  std::optional<Path> start_anywhere(int border) {
    const double heading = any_heading();
    const int last = style_.side - 1 - border;
    const int places = (last - border + 1) * (last - border + 1);
    for (int i = 0; i < 2 * places; ++i) {
      const Pixel start = {random_.between(border, last), random_.between(border, last)};
      if (occupancy_[start] > kFree) continue;
      Path path = start_at(start, heading);
      const Dash& dash = path.dashes.front();
      const bool fits = dash.box().grown(margin_).all([&](Pixel at) {
        return (is_inside(at, border) && occupancy_[at] <= kFree) || dash.halo(at, margin_) < 1;
      });
      if (fits) return path;
    }
    return std::nullopt;
  }

  /// The highest occupancy within a margin of `centre`.
  [[nodiscard]] float crowding(Pixel centre) const {
    float most = 0;
    Box{centre, centre}.grown(margin_).within(style_.side).for_each([&](Pixel at) {
      const int y = at.row - centre.row;
      const int x = at.column - centre.column;
      if (y * y + x * x <= margin_ * margin_) most = std::max(most, occupancy_[at]);
    });
    return most;
  }

  /// The weights favour small turns and free space.
  [[nodiscard]] std::vector<Candidate> candidates(Pixel pivot, double heading) const {
    std::vector<Candidate> found;
    found.reserve(ring_.size());
    double total = 0;
    for (const auto& [offset, turned] : ring_) {
      const Pixel end = {pivot.row + offset.row, pivot.column + offset.column};
      const double apart = std::abs(turned - heading);
      const double turn = style_.continuity * std::min(apart, 2 * kPi - apart);
      if (turn >= kPi / 2 || !occupancy_.contains(end)) continue;
      const double weight = std::pow(std::cos(turn), 2) * (1 - crowding(end));
      if (weight > 1e-6) found.push_back({end, turned, total += weight});
    }
    return found;
  }

  bool extend(Path& path) {
    const Pixel pivot = advance(path.pivot, path.heading, style_.dash_length + 2 * margin_);
    const std::vector<Candidate> found = candidates(pivot, path.heading);
    for (int i = 0; i < kDashTries && !found.empty(); ++i) {
      const double drawn = random_.uniform() * found.back().total_weight;
      const Candidate& next = *std::ranges::lower_bound(found, drawn, {}, &Candidate::total_weight);
      const Dash dash(next.end, next.heading - kPi, style_.dash_length, style_.thickness);
      const auto is_clear = [&](Pixel at) {
        return occupancy_[at] == 0 || occupancy_[at] + dash.halo(at, margin_) < kCollision;
      };
      if (!halo_box(dash).all(is_clear)) continue;
      occupy(path.dashes.back());
      path.dashes.push_back(dash);
      path.end = next.end;
      path.pivot = pivot;
      path.heading = next.heading;
      return true;
    }
    return false;
  }

  void occupy(const Dash& dash) {
    halo_box(dash).for_each(
        [&](Pixel at) { occupancy_[at] = std::max(occupancy_[at], dash.halo(at, margin_)); });
  }

  const Style& style_;
  const int margin_;
  Random& random_;
  const std::vector<Spoke> ring_;
  Plane<float> occupancy_;
};

}  // namespace

std::vector<Path> grow_paths(const Style& style, Random& random) {
  const Grower empty(style, random.between(style.least_margin, style.most_margin), random);
  for (;;) {
    Grower grower = empty;
    std::optional<std::vector<Path>> paths = grower.long_paths();
    if (!paths) continue;
    for (int i = 0; i < style.distractors; ++i) {
      std::optional<Path> path;
      for (int tries = 0; !path && tries < kDistractorTries; ++tries) path = grower.distractor();
      if (path) paths->push_back(*path);
    }
    return *paths;
  }
}

}  // namespace ioattn::tasks
