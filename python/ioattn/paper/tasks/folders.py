"""Reads a classification task from a folder that has a folder of files for each label.

Those folders lie either in `train` and `test`, or in the folder itself. Then every tenth file is
held out for the test. Every tenth training file is held out for the learning curve.
"""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from tqdm import tqdm  # type: ignore[import-untyped, unused-ignore]

from ioattn.bench.errors import UsageError
from ioattn.paper.tasks import corpus
from ioattn.paper.tasks.samples import Samples, Task

HELD_OUT = 10  # One file in this many is held out.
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
    for label, files in enumerate(labels):
        for chosen, some in zip(sets, files, strict=True):
            chosen += [(path, label) for path in some[:most]]
    for chosen in sets:
        chosen.sort(key=lambda each: _lot(each[0]))
    every = [each for chosen in sets for each in chosen]
    contents = [read(path) for path, _ in tqdm(every, "reading", unit="file", leave=False)]
    samples = _padded(contents, [label for _, label in every])
    first, second = len(sets[0]), len(sets[0]) + len(sets[1])
    return Task(name, samples[:first], samples[first:second], samples[second:], len(labels), side)


def _files_by_label(folder: Path) -> list[tuple[Sequence[Path], ...]]:
    """Gives each label's files for training, for validation and for the test."""
    top = _subfolders(folder)
    if "train" in top and "test" in top:
        learned, tested = _subfolders(top["train"]), _subfolders(top["test"])
        learned.pop("unsup", None)  # IMDb keeps its reviews without a label there.
        if unmatched := sorted(learned.keys() ^ tested.keys()):
            raise UsageError(f"{folder} has the label {unmatched[0]} in only one of train and test")
        splits = [(_files(learned[x], FEWEST - 1), _files(tested[x], 1)) for x in learned]
    else:
        splits = [_hold_out(_files(each, FEWEST)) for each in top.values()]
    if len(splits) < 2:
        raise UsageError(
            f"{folder} needs a folder of files for each of two or more labels, either in itself or "
            "in its folders train and test"
        )
    return [(*_hold_out(training), test) for training, test in splits]


def _subfolders(folder: Path) -> dict[str, Path]:
    return {x.name: x for x in sorted(folder.iterdir()) if x.is_dir() and corpus.is_content(x.name)}


def _files(folder: Path, fewest: int) -> list[Path]:
    files = sorted(corpus.files_under(folder), key=_lot)
    if len(files) < fewest:
        raise UsageError(f"{folder} has {len(files)} files; a label needs {fewest} there")
    return files


def _lot(path: Path) -> bytes:
    """Sorting by it shuffles files, in the same way on every machine."""
    return hashlib.sha256(bytes(Path(*path.parts[-2:]))).digest()


def _hold_out(files: list[Path]) -> tuple[list[Path], list[Path]]:
    count = max(1, len(files) // HELD_OUT)
    return files[count:], files[:count]


def _padded(contents: Sequence[bytes], labels: Sequence[int]) -> Samples:
    lengths = torch.tensor([len(content) for content in contents], dtype=torch.int32)
    tokens = np.zeros((len(contents), max(1, int(lengths.max()))), np.uint8)
    for row, content in zip(tokens, contents, strict=True):
        row[: len(content)] = np.frombuffer(content, np.uint8)
    return Samples(torch.from_numpy(tokens), lengths, torch.tensor(labels))
