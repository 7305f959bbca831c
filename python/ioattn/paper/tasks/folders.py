"""Reads a classification task from a folder that has a folder of files for each label.

Those folders lie either in `train` and `test`, or in the folder itself. Then every tenth file is
held out for the test. Every tenth training file is held out for the learning curve.
"""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from tqdm import tqdm  # type: ignore[import-untyped, unused-ignore]

from ioattn.bench.errors import UsageError
from ioattn.paper.tasks import corpus
from ioattn.paper.tasks.samples import Samples, Task

#: Of each, the first folder that exists is read.
TRAINING, TEST = ("train", "training"), ("test", "testing", "val", "valid", "validation", "dev")
UNLABELLED = "unsup"  # IMDb keeps its reviews without a label there.
FEWEST = 3  # A label needs a file for each of the three sets.

Labelled = list[tuple[Path, int]]


def read_documents(name: str, folder: Path, length: int, most: int | None = None) -> Task:
    """Keeps each document's first `length` bytes, and `most` files for each label and set."""
    return _read(name, folder, lambda path: corpus.read_text(path).encode()[:length], most, None)


def read_images(name: str, folder: Path, side: int, most: int | None = None) -> Task:
    """The tokens are grey pixels."""

    def read(path: Path) -> bytes:
        try:
            with Image.open(path) as image:
                if image.size != (side, side):
                    raise ValueError(f"it is {image.width} by {image.height} pixels")
                if image.mode.startswith(("I", "F")):
                    raise ValueError("its pixels have more than 8 bits")
                return ImageOps.exif_transpose(image).convert("L").tobytes()
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            raise UsageError(
                f"{path} is not an 8-bit image of {side} by {side}: {error}"
            ) from error

    return _read(name, folder, read, most, side)


def _read(
    name: str, folder: Path, read: Callable[[Path], bytes], most: int | None, side: int | None
) -> Task:
    labels = _files_by_label(folder)
    sets: list[Labelled] = [[], [], []]
    for label, files in enumerate(labels.values()):
        for chosen, some in zip(sets, files, strict=True):
            chosen += [(path, label) for path in some[:most]]
    for chosen in sets:
        chosen.sort(key=lambda each: corpus.lot(each[0]))
    every = [each for chosen in sets for each in chosen]
    contents = [read(path) for path, _ in tqdm(every, "reading", unit="file", leave=False)]
    if not any(contents):
        raise UsageError(f"{folder} has only empty files")
    samples = _padded(contents, [label for _, label in every])
    first, second = len(sets[0]), len(sets[0]) + len(sets[1])
    learned = set(contents[:first])
    repeated = sum(content in learned for content in contents[second:])
    parts = samples[:first], samples[first:second], samples[second:]
    return Task(name, *parts, list(labels), side, repeated)


def _files_by_label(folder: Path) -> dict[str, tuple[Sequence[Path], ...]]:
    """Gives each label's files for training, for validation and for the test."""
    top = _subfolders(folder)
    lowered = {name.lower(): path for name, path in top.items()}
    learned, tested = ([lowered[x] for x in names if x in lowered] for names in (TRAINING, TEST))
    if learned and tested:
        of_learned, of_tested = _subfolders(learned[0]), _subfolders(tested[0])
        if unmatched := sorted(of_learned.keys() ^ of_tested.keys()):
            raise UsageError(
                f"{folder} has the label {unmatched[0]} in only one of {learned[0].name} and "
                f"{tested[0].name}"
            )
        splits = {
            x: (_files(y, FEWEST - 1), _files(of_tested[x], 1)) for x, y in of_learned.items()
        }
    else:
        inner = [_subfolders(each).keys() for each in top.values()]
        if inner and len(inner[0]) > 1 and all(each == inner[0] for each in inner):
            raise UsageError(
                f"{folder} has the same folders in each of its own, which hides which are the "
                "labels; name the outer ones train and test"
            )
        splits = {name: _hold_out(_files(each, FEWEST)) for name, each in top.items()}
    if len(splits) < 2:
        raise UsageError(
            f"{folder} needs a folder of files for each of two or more labels, either in itself or "
            "in its folders train and test"
        )
    return {name: (*_hold_out(training), test) for name, (training, test) in splits.items()}


def _subfolders(folder: Path) -> dict[str, Path]:
    entries = (x for x in sorted(folder.iterdir()) if x.is_dir() and x.name != UNLABELLED)
    return {x.name: x for x in entries if corpus.is_content(x.name)}


def _files(folder: Path, fewest: int) -> list[Path]:
    files = sorted(corpus.files_under(folder), key=corpus.lot)
    if len(files) < fewest:
        raise UsageError(f"{folder} has {len(files)} files; a label needs {fewest} there")
    return files


def _hold_out(files: list[Path]) -> tuple[list[Path], list[Path]]:
    count = max(1, len(files) // corpus.HELD_OUT)
    return files[count:], files[:count]


def _padded(contents: Sequence[bytes], labels: Sequence[int]) -> Samples:
    lengths = torch.tensor([len(content) for content in contents], dtype=torch.int32)
    tokens = np.zeros((len(contents), int(lengths.max())), np.uint8)
    for row, content in zip(tokens, contents, strict=True):
        row[: len(content)] = np.frombuffer(content, np.uint8)
    return Samples(torch.from_numpy(tokens), lengths, torch.tensor(labels))
