"""Reads the text that a language model learns."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ioattn.bench.errors import UsageError

BYTE_VALUES = 256
HELD_OUT = 10  # About one part in this many is held out.
#: File managers and archivers leave these among a user's files.
LITTER = "thumbs.db", "desktop.ini", "__macosx", "__pycache__"


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(f"{path} cannot be read as UTF-8 text: {error}") from error


def is_content(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in LITTER


def files_under(folder: Path) -> Iterator[Path]:
    """Yields them in order, without hidden ones. Links to folders are not followed."""

    def fail(error: OSError) -> None:
        raise error

    for parent, folders, names in os.walk(folder, onerror=fail):
        folders[:] = sorted(filter(is_content, folders))
        yield from filter(Path.is_file, (Path(parent, x) for x in sorted(names) if is_content(x)))


def lot(path: Path) -> bytes:
    """Sorting by it shuffles paths, in the same way on every machine."""
    return hashlib.sha256(bytes(Path(*path.parts[-2:]))).digest()


def require_tokens(path: Path, count: int, least: int) -> None:
    if count < least:
        raise UsageError(f"--text: {path} has {count} tokens; this run needs {least}")


def as_bytes(data: bytes) -> Tensor:
    return torch.tensor(np.frombuffer(data, np.uint8))


def draw_sequences(tokens: Tensor, count: int, length: int, generator: torch.Generator) -> Tensor:
    """Draws a (count, length) batch from anywhere in the text."""
    sequences = tokens.unfold(0, length, 1)
    return sequences[
        torch.randint(len(sequences), (count,), generator=generator, device=tokens.device)
    ]
