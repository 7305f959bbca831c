// Grows Pathfinder's paths, which keep a margin from each other.
#pragma once

#include <vector>

#include "dash.h"
#include "pathfinder.h"

namespace ioattn::tasks {

struct Path {
  std::vector<Dash> dashes;
  Pixel start, end;
  Pixel pivot;  ///< It lies a margin behind the last dash, which points away from it.
  double heading;
};

/// The two long paths come first.
std::vector<Path> grow_paths(const Style& style, Random& random);

}  // namespace ioattn::tasks
