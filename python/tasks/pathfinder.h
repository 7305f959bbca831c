// Pathfinder, by the recipe of Linsley et al. (arXiv:1805.08315) that the Long Range Arena uses.
// Two long dashed paths lie among short ones. One disc marks the start of a long path, and another
// the end of the same path or of the other.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "random.h"
#include "raster.h"

namespace ioattn::tasks {

/// ioattn.paper.tasks.pathfinder.Style describes the fields.
struct Style {
  int side, padding, start_distance, dash_length, least_margin, most_margin;
  double thickness, continuity, marker_radius;
  int dashes, distractors, distractor_dashes;
  double brightness, distractor_brightness;
};

struct Answer {
  bool connected;
  std::array<Pixel, 2> markers;
};

/// Each span has an entry for each pixel, by rows. `marks` gets the number of markers on the path
/// that a pixel belongs to. The style must leave room for both long paths.
Answer draw_picture(const Style& style, std::span<std::uint8_t> pixels,
                    std::span<std::uint8_t> marks, Random& random);

}  // namespace ioattn::tasks
