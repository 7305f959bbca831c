#include "tasks.h"

#include <nanobind/ndarray.h>

#include <cstddef>
#include <cstdint>
#include <span>

#include "../tasks/listops.h"
#include "../tasks/pathfinder.h"

namespace ioattn::python {
namespace {

/// Its first axis counts the samples.
template <class T, std::size_t kAxes>
using Samples = nanobind::ndarray<T, nanobind::ndim<kAxes>, nanobind::c_contig>;

template <class Bytes>
std::span<std::uint8_t> sample_of(const Bytes& samples, std::size_t index) {
  const std::size_t size = samples.size() / samples.shape(0);
  return {samples.data() + index * size, size};
}

/// A sample depends only on the seed and on its number, which counts from `first`.
template <class Draw>
void draw_all(std::uint64_t seed, std::uint64_t first, std::size_t count, Draw draw) {
  const nanobind::gil_scoped_release release;
#pragma omp parallel for schedule(dynamic)
  for (std::size_t index = 0; index < count; ++index) {
    tasks::Random random(seed, first + index);
    draw(index, random);
  }
}

tasks::Style style_of(nanobind::handle style) {
  const auto integer = [&](const char* name) { return nanobind::cast<int>(style.attr(name)); };
  const auto real = [&](const char* name) { return nanobind::cast<double>(style.attr(name)); };
  return {.side = integer("side"),
          .padding = integer("padding"),
          .start_distance = integer("start_distance"),
          .dash_length = integer("dash_length"),
          .least_margin = integer("least_margin"),
          .most_margin = integer("most_margin"),
          .thickness = real("thickness"),
          .continuity = real("continuity"),
          .marker_radius = real("marker_radius"),
          .dashes = integer("dashes"),
          .distractors = integer("distractors"),
          .distractor_dashes = integer("distractor_dashes"),
          .brightness = real("brightness"),
          .distractor_brightness = real("distractor_brightness")};
}

void draw_listops(std::uint64_t seed, int shortest, const Samples<std::uint8_t, 2>& tokens,
                  const Samples<std::int32_t, 1>& lengths, const Samples<std::int64_t, 1>& values) {
  draw_all(seed, 0, tokens.shape(0), [&](std::size_t index, tasks::Random& random) {
    const tasks::Expression drawn = draw_expression(shortest, sample_of(tokens, index), random);
    lengths(index) = drawn.length;
    values(index) = drawn.value;
  });
}

void draw_pathfinder(std::uint64_t seed, std::uint64_t first, nanobind::handle given,
                     const Samples<std::uint8_t, 3>& pixels, const Samples<std::uint8_t, 3>& marks,
                     const Samples<std::int32_t, 3>& markers,
                     const Samples<std::int64_t, 1>& labels) {
  const tasks::Style style = style_of(given);
  draw_all(seed, first, pixels.shape(0), [&](std::size_t index, tasks::Random& random) {
    const tasks::Answer answer =
        draw_picture(style, sample_of(pixels, index), sample_of(marks, index), random);
    labels(index) = answer.connected ? 1 : 0;
    for (int i = 0; i < 2; ++i) {
      markers(index, i, 0) = answer.markers[i].row;
      markers(index, i, 1) = answer.markers[i].column;
    }
  });
}

}  // namespace

void bind_tasks(nanobind::module_& module) {
  using namespace nanobind::literals;
  module.def("draw_listops", draw_listops, "seed"_a, "shortest"_a, "tokens"_a.noconvert(),
             "lengths"_a.noconvert(), "values"_a.noconvert());
  module.def("draw_pathfinder", draw_pathfinder, "seed"_a, "first"_a, "style"_a,
             "pixels"_a.noconvert(), "marks"_a.noconvert(), "markers"_a.noconvert(),
             "labels"_a.noconvert());
}

}  // namespace ioattn::python
