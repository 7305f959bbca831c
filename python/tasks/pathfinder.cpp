#include "pathfinder.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "paths.h"

namespace ioattn::tasks {
namespace {

/// Where shapes overlap, the brightest one shows.
class Canvas {
 public:
  explicit Canvas(int side) : ink_(side), marks_(side) {}

  void draw_path(const Path& path, float brightness, int marks) {
    for (const Dash& dash : path.dashes)
      draw(dash.box(), [&](double y, double x) { return dash.covers(y, x); }, brightness, marks);
  }

  void draw_disc(Pixel centre, double radius, int marks) {
    const auto covers = [&](double y, double x) {
      return std::hypot(y - centre.row, x - centre.column) <= radius;
    };
    draw(Box{centre, centre}.grown(static_cast<int>(radius) + 1), covers, 1, marks);
  }

  void write(std::span<std::uint8_t> pixels, std::span<std::uint8_t> marks) const {
    const float scale = 255 / std::ranges::max(ink_.values());
    std::ranges::transform(ink_.values(), pixels.begin(),
                           [&](float ink) { return std::lround(ink * scale); });
    std::ranges::copy(marks_.values(), marks.begin());
  }

 private:
  template <class Covers>
  void draw(const Box& box, Covers covers, float brightness, int marks) {
    draw_smooth(box, covers, [&](Pixel at, float ink) {
      if (!ink_.contains(at) || ink * brightness <= ink_[at]) return;
      ink_[at] = ink * brightness;
      marks_[at] = marks;
    });
  }

  Plane<float> ink_;
  Plane<std::uint8_t> marks_;
};

}  // namespace

Answer draw_picture(const Style& style, std::span<std::uint8_t> pixels,
                    std::span<std::uint8_t> marks, Random& random) {
  const std::vector<Path> paths = grow_paths(style, random);
  const int from = random.between(0, 1);
  const int to = random.between(0, 1);
  const auto markers_on = [&](int path) { return (path == from ? 1 : 0) + (path == to ? 1 : 0); };
  Canvas canvas(style.side);
  for (int i = 0; i < std::ssize(paths); ++i)
    canvas.draw_path(paths[i], i < 2 ? style.brightness : style.distractor_brightness,
                     markers_on(i));
  const Answer answer = {.connected = from == to, .markers = {paths[from].start, paths[to].end}};
  for (const Pixel marker : answer.markers)
    canvas.draw_disc(marker, style.marker_radius, markers_on(from));
  canvas.write(pixels, marks);
  return answer;
}

}  // namespace ioattn::tasks
