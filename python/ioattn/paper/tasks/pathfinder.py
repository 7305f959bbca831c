"""Generates Pathfinder, whose label is whether a dashed path joins an image's two discs."""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from ioattn._native import _core

CLASSES = "apart", "joined"
AT_ONCE = 1024  # Ctrl-C is answered after so many images.
OFFSET_STEP = 8  # Offsets between discs are matched on a grid of so many pixels.


class Style(NamedTuple):
    """Lengths are in pixels."""

    side: int
    padding: int  #: Paths stay this far from the edge.
    start_distance: int  #: The two long paths start this far apart.
    dash_length: int
    least_margin: int  #: Dashes keep twice an image's margin between them.
    most_margin: int
    thickness: float
    continuity: float  #: The higher it is, the less a path turns.
    marker_radius: float
    distractors: int  #: An image has at most this many short paths.
    brightness: float  #: That of the discs is 1.
    distractor_brightness: float
    dashes: int = 14
    distractor_dashes: int = 4


#: These are the Long Range Arena's settings. At 32 pixels it asks for five short paths, but its
#: generator places 1.2 on average. Ours places more of them, so it asks for two.
PATHFINDER_32 = Style(32, 1, 7, 2, 1, 1, 0.5, 1.0, 1.5, 2, 1.5, 2.0)
PATH_X = Style(128, 1, 20, 5, 2, 3, 1.5, 1.8, 3.0, 8, 0.9, 0.9)
PATH_256 = Style(256, 22, 27, 5, 3, 3, 2.0, 1.8, 5.0, 7, 1.0, 1.0)


class Pictures(NamedTuple):
    pixels: Tensor  #: They are uint8, (count, side, side).
    marks: Tensor  #: For each pixel, it counts the discs on that pixel's path.
    markers: Tensor  #: The (row, column) of the discs at a start and at an end, (count, 2, 2).
    labels: Tensor


def draw(style: Style, count: int, seed: int, first: int = 0) -> Pictures:
    """An image depends only on the style, the seed and its number, which counts from `first`."""
    shape = count, style.side, style.side
    pictures = Pictures(
        pixels=torch.empty(shape, dtype=torch.uint8),
        marks=torch.empty(shape, dtype=torch.uint8),
        markers=torch.empty(count, 2, 2, dtype=torch.int32),
        labels=torch.empty(count, dtype=torch.int64),
    )
    for start in range(0, count, AT_ONCE):
        pixels, marks, markers, labels = (x[start : start + AT_ONCE] for x in pictures)
        _core.draw_pathfinder(seed, first + start, style, pixels, marks, markers, labels)
    return pictures


def matched_by_places(pictures: Pictures) -> list[int]:
    """Chooses as many images of each label for each quadrant of the disc at a path's start and
    each offset to the other disc. These hint at the label in a whole set. The distance alone would
    not do, because paths drift as their coordinates are rounded up."""
    starts, ends = pictures.markers.unbind(1)
    quadrants = 2 * starts // pictures.pixels.shape[1]
    places = torch.cat([quadrants, (ends - starts) // OFFSET_STEP], 1).tolist()
    groups: defaultdict[tuple[int, ...], tuple[list[int], list[int]]]
    groups = defaultdict(lambda: ([], []))
    for index, (place, label) in enumerate(zip(places, pictures.labels.tolist(), strict=True)):
        groups[tuple(place)][label].append(index)
    pairs = (pair for group in groups.values() for pair in zip(*group, strict=False))
    return [index for pair in pairs for index in pair]
