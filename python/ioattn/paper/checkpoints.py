"""Keeps each model's training state in a file, so that a killed run can go on."""

import hashlib
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ioattn.bench.errors import UsageError

State = dict[str, Any]

FORMAT = 1


@dataclass
class Checkpoints:
    folder: Path
    used: list[Path] = field(default_factory=list)

    def path_of(self, name: str, settings: Iterable[object]) -> Path:
        """Other settings or data give another file, so runs never spoil each other's work."""
        digest = hashlib.sha256()
        for each in settings:
            if isinstance(each, Tensor):
                digest.update(each.cpu().contiguous().numpy().data)
            else:
                digest.update(repr(each).encode())
        stem = re.sub(r"\W+", "-", name.lower())
        self.used.append(self.folder / f"{stem}-{digest.hexdigest()[:12]}.pt")
        return self.used[-1]

    def resume(self, path: Path, restore: Callable[[State], None]) -> None:
        if not path.exists():
            return
        try:
            state = torch.load(path, "cpu", weights_only=True)
            if state["format"] != FORMAT:
                raise ValueError(f"it has format {state['format']}, and this release has {FORMAT}")
            restore(state)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # PyTorch raises many classes for a damaged file.
            raise UsageError(
                f"{path} cannot be resumed; move it away to train that model anew. {error}"
            ) from error

    def save(self, path: Path, state: State) -> None:
        """Replaces the file in one step, so that a kill or a power cut leaves a whole one."""
        self.folder.mkdir(exist_ok=True)
        draft = path.with_suffix(".partial")
        with draft.open("wb") as file:
            torch.save({"format": FORMAT, **state}, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)

    def retire(self) -> None:
        """Keeps a complete run's weights under names that the next run does not resume."""
        for path in filter(Path.exists, self.used):
            path.replace(path.with_suffix(".finished.pt"))
