"""Divides a file, or a folder of packages, into text to learn and text to hold out."""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm  # type: ignore[import-untyped, unused-ignore]

from ioattn.bench.errors import UsageError
from ioattn.paper.tasks import corpus

SUFFIXES = ".py", ".txt", ".md"
VENDORED = "_vendor"  # Python packages keep edited copies of others there.
MOST_HELD_OUT = 2**23  # More bytes than these would only lengthen the test.

Parts = tuple[str, ...]  #: They are those of a path within the folder.


class Split(NamedTuple):
    learned: bytes
    held: bytes
    notes: list[str]


def split(path: Path, suffixes: Collection[str], least: int) -> Split:
    """Each part has at least `least` bytes."""
    if not path.is_dir():
        text = corpus.read_text(path).encode()
        corpus.require_tokens(path, len(text), 2 * least)
        held = max(least, min(len(text) // corpus.HELD_OUT, MOST_HELD_OUT))
        return Split(text[:-held], text[-held:], ["The text's end is held out."])
    texts, notes = _read(path, suffixes)
    packages = _packages(texts)
    del texts
    sizes = {name: len(text) for name, text in packages.items()}
    corpus.require_tokens(path, sum(sizes.values()), 2 * least)
    chosen = _choose(sizes, least)
    if sum(sizes.values()) - sum(map(sizes.__getitem__, chosen)) < least:
        raise UsageError(
            f"--text: {path} cannot be divided by its files and folders into two parts of "
            f"{least} bytes; name a folder inside it"
        )
    notes.append(f"{len(chosen)} of {len(sizes)} packages are held out whole.")
    held_text = b"".join([packages.pop(name) for name in chosen])
    return Split(b"".join(packages.values()), held_text, notes)


def _read(folder: Path, suffixes: Collection[str]) -> tuple[dict[Parts, bytes], list[str]]:
    endings = tuple("." + suffix.lower().lstrip(".") for suffix in suffixes)
    files = [x for x in corpus.files_under(folder) if x.name.lower().endswith(endings)]
    if not files:
        raise UsageError(f"--text: {folder} has no file that ends in {' or '.join(endings)}")
    # Packages hold copies of each other, which would put held-out text among the learned.
    places: dict[bytes, Parts] = {}
    unreadable: dict[str, UsageError] = {}
    for file in tqdm(files, "reading", unit="file", leave=False):
        parts = file.relative_to(folder).parts
        if VENDORED in parts:
            continue
        try:
            places.setdefault(corpus.read_text(file).encode(), parts)
        except UsageError as error:
            unreadable[str(Path(*parts))] = error
    if 2 * len(unreadable) > len(files):
        raise next(iter(unreadable.values()))
    copies = len(files) - len(places) - len(unreadable)
    notes = [f"Of {len(files)} files, {copies} are left out as copies."]
    if unreadable:
        notes.append(
            f"Files that are not UTF-8 are left out: {len(unreadable)}, with {min(unreadable)!r}."
        )
    return {parts: text for text, parts in places.items()}, notes


def _packages(texts: dict[Parts, bytes], depth: int = 1) -> dict[Parts, bytes]:
    """A package is a file or folder at the top. One that holds nearly everything, as an
    environment's `lib` does, is opened in turn."""
    groups: dict[Parts, dict[Parts, bytes]] = {}
    for parts, text in texts.items():
        groups.setdefault(parts[:depth], {})[parts] = text
    packages: dict[Parts, bytes] = {}
    total = sum(map(len, texts.values()))
    for name, group in groups.items():
        if len(group) > 1 and sum(map(len, group.values())) > total - total // corpus.HELD_OUT:
            packages |= _packages(group, depth + 1)
        else:
            packages[name] = b"".join(group.values())
    return packages


def _choose(sizes: dict[Parts, int], least: int) -> list[Parts]:
    """Takes small packages in a fixed random order, and larger ones only if it must."""
    wanted = max(least, min(sum(sizes.values()) // corpus.HELD_OUT, MOST_HELD_OUT))
    small, total = wanted // 4, 0
    chosen = []
    for name in sorted(sizes, key=lambda x: (max(sizes[x], small), corpus.lot(Path(x[-1])))):
        if total >= wanted or (total >= least and sizes[name] > wanted):
            break
        chosen.append(name)
        total += sizes[name]
    return chosen
