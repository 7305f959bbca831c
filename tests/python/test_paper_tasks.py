"""The data of the experiments: what the generators draw, and how users' folders are read."""

import statistics

import pytest
import torch
from PIL import Image

from ioattn.bench.errors import UsageError
from ioattn.paper import path_256, path_x
from ioattn.paper.tasks import folders, listops, packages, pathfinder
from paper_harness import write_files

OPERATORS = {
    "[MIN": min,
    "[MAX": max,
    "[MED": lambda operands: int(statistics.median(operands)),
    "[SM": lambda operands: sum(operands) % 10,
}
SYMBOLS = *"0123456789", *OPERATORS, "]"


def value_of(symbols, first, depth=1):
    assert depth <= 10
    if first.isdigit():
        return int(first)
    operands = [value_of(symbols, each, depth + 1) for each in iter(symbols.__next__, "]")]
    assert 2 <= len(operands) <= 10
    return OPERATORS[first](operands)


def test_an_expression_has_its_label_as_its_value():
    samples = listops.draw(2000, 40, seed=5)
    for tokens, length, label in zip(samples.tokens, samples.lengths, samples.labels, strict=True):
        symbols = (SYMBOLS[token] for token in tokens[:length].tolist())
        assert value_of(symbols, next(symbols)) == label
        assert next(symbols, None) is None
        assert not tokens[length:].any()


def test_listops_has_the_arenas_lengths_and_labels():
    samples = listops.draw(2000, 4000, seed=0)
    assert 500 < samples.lengths.min() < samples.lengths.max() < 2000
    assert samples.lengths.float().mean() == pytest.approx(1035, abs=25)
    assert (samples.labels.bincount() / 4000)[[0, 9]].tolist() == pytest.approx(
        [0.17] * 2, abs=0.02
    )
    assert len(samples.tokens.unique(dim=0)) == 4000


def test_an_image_depends_on_its_seed_and_number_alone(monkeypatch):
    whole = pathfinder.draw(pathfinder.PATHFINDER_32, 20, seed=3)
    monkeypatch.setattr(pathfinder, "AT_ONCE", 4)
    part = pathfinder.draw(pathfinder.PATHFINDER_32, 13, seed=3, first=7)
    assert all(torch.equal(all_[7:], some) for all_, some in zip(whole, part, strict=True))
    other = pathfinder.draw(pathfinder.PATHFINDER_32, 20, seed=4)
    assert len(torch.cat([whole.pixels, other.pixels]).unique(dim=0)) == 40


@pytest.mark.parametrize(
    ("style", "brightness", "distance"),
    [(pathfinder.PATH_X, 7.88, 75.4), (pathfinder.PATH_256, 2.95, 124.5)],
    ids=["Path-X", "Path-256"],
)
def test_images_have_the_means_of_the_original_generators(style, brightness, distance):
    """They are the means of 250 and of 1000 images from the generator of Linsley et al."""
    pictures = pathfinder.draw(style, 128, seed=0)
    assert pictures.pixels.float().mean() == pytest.approx(brightness, rel=0.03)
    apart = pictures.markers.diff(dim=1).float().norm(dim=2)
    assert apart.mean() == pytest.approx(distance, rel=0.08)
    assert pictures.labels.float().mean() == pytest.approx(0.5, abs=0.13)


def test_pathfinder_32_has_about_the_clutter_of_the_original_generator():
    """That is the mean of 672 of its images."""
    pixels = pathfinder.draw(pathfinder.PATHFINDER_32, 512, seed=0).pixels
    assert pixels.float().mean() == pytest.approx(20.3, rel=0.06)


def test_matched_images_pair_the_labels_where_the_discs_lie_alike():
    images = [
        ((10, 10), (10, 50), 1),
        ((10, 10), (50, 10), 0),  # The distance is the same, but not the direction.
        ((40, 10), (40, 50), 0),  # The offset is the same, but not the quadrant.
        ((20, 12), (23, 55), 0),
        ((12, 12), (12, 52), 1),  # The first image has taken the only partner.
        ((50, 50), (20, 20), 0),
        ((52, 48), (21, 20), 1),
    ]
    markers = torch.tensor([image[:2] for image in images], dtype=torch.int32)
    labels = torch.tensor([image[2] for image in images])
    pictures = pathfinder.Pictures(torch.zeros(len(images), 64, 64), None, markers, labels)
    assert sorted(pathfinder.matched_by_places(pictures)) == [0, 3, 5, 6]


@pytest.mark.parametrize("stage", [*path_x.RECIPE.stages, *path_256.RECIPE.stages])
def test_the_label_says_whether_a_chain_of_dashes_joins_the_discs(stage):
    pictures = pathfinder.draw(stage.style._replace(distractors=0), 12, seed=1)
    gap = 2 * stage.style.most_margin + 3
    for pixels, marks, markers, label in zip(*pictures, strict=True):
        start, end = map(tuple, markers.tolist())
        assert pixels[start] > 200
        assert marks[start] == marks[end] == 1 + label
        assert set(marks[pixels > 64].tolist()) == ({0, 2} if label else {1})
        lit = ((pixels > 64) & (marks > 0)).nonzero().float()
        near = torch.cdist(lit, lit) <= gap
        reached = (lit == markers[0]).all(1)
        while label and not torch.equal(more := near[reached].any(0), reached):
            reached = more
        assert reached.all() == label


def labelled(count, *parts):
    return {
        f"{part}{label}/{n}.txt": f"{label} {part}{n}"
        for part in parts
        for label in ("no", "yes")
        for n in range(count)
    }


def texts_of(samples):
    rows = zip(samples.tokens.tolist(), samples.lengths.tolist(), strict=True)
    return [bytes(tokens[:length]).decode() for tokens, length in rows]


@pytest.mark.parametrize(
    ("parts", "sizes"),
    [([""], (34, 2, 4)), (["train/", "test/"], (36, 4, 40)), (["Training/", "val/"], (36, 4, 40))],
)
def test_each_document_is_in_one_set_with_its_label(tmp_path, parts, sizes):
    files = labelled(20, *parts)
    litter = {f"{parts[0]}{x}": b"\xff" for x in ("no/.DS_Store", "no/Thumbs.db", "urls.txt")}
    unlabelled = {f"{parts[0]}unsup/0.txt": "?", "__MACOSX/no/x": b"\xff"}
    task = folders.read_documents("", write_files(tmp_path, files | litter | unlabelled), 100)
    sets = task.training, task.validation, task.test
    assert tuple(map(len, sets)) == sizes
    assert sorted(text for each in sets for text in texts_of(each)) == sorted(files.values())
    for each in sets:
        assert [text.startswith("yes") for text in texts_of(each)] == each.labels.tolist()
    assert all(parts[-1] in text for text in texts_of(task.test))
    assert "0 equal a training one. The classes are 'no', 'yes'," in task.describe()


def test_documents_from_windows_are_the_same_and_are_cut(tmp_path):
    files = dict.fromkeys(labelled(3, ""), "\ufeffa\r\nb\r\nc".encode())
    task = folders.read_documents("", write_files(tmp_path, files), 4)
    assert texts_of(task.test) == ["a\nb\n"] * 2
    assert task.repeated == 2


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"a.txt": "", "b.txt": ""}, "needs a folder of files for each of two or more labels"),
        (labelled(3, "2020/", "2021/"), "hides which are the labels"),
        (dict.fromkeys(labelled(3, ""), ""), "only empty files"),
        (labelled(2, ""), "has 2 files; a label needs 3"),
        (labelled(3, "train/", "test/") | {"test/maybe/0": ""}, "label maybe in only one"),
        (labelled(3, "") | {"no/x": "é".encode("latin-1")}, "x cannot be read as UTF-8"),
    ],
)
def test_a_bad_folder_of_documents(tmp_path, files, cause):
    with pytest.raises(UsageError, match=cause):
        folders.read_documents("", write_files(tmp_path, files), 100)


def test_images_turn_grey_and_bad_ones_are_named(tmp_path):
    for label, colour in ("a", (255, 0, 0)), ("b", (0, 255, 0)):
        (tmp_path / label).mkdir()
        for name in "0.png", "1.bmp", "2.gif":
            Image.new("RGB", (32, 32), colour).save(tmp_path / label / name)
    test = folders.read_images("", tmp_path, 32).test
    assert torch.equal(test.tokens, torch.tensor([[76], [150]])[test.labels].expand(2, 1024))
    for image, cause in (Image.new("L", (32, 8)), "32 by 8"), (Image.new("I;16", (32, 32)), "bits"):
        image.save(tmp_path / "a/bad.png")
        with pytest.raises(UsageError, match=f"bad.png .*{cause}"):
            folders.read_images("", tmp_path, 32)
    (tmp_path / "a/bad.png").write_text("no picture")
    with pytest.raises(UsageError, match=r"bad\.png is not"):
        folders.read_images("", tmp_path, 32)


@pytest.mark.parametrize("root", ["", "lib/python/site-packages/"])
def test_packages_are_held_out_whole_and_copies_once(tmp_path, root):
    files = {f"{root}p{p}/sub/{n}.py": f"p{p:02}.{n} " * 20 for p in range(40) for n in range(3)}
    files |= {f"{root}q/vendored{p}.py": f"p{p:02}.0 " * 20 for p in range(40)}
    files |= {f"{root}q/_vendor/{p}.py": f"p{p:02}.0 " * 21 for p in range(40)}
    files |= {"bin/x.py": "", f"{root}p0/old.py": b"\xe9", f"{root}p0/x.so": "binary"}
    split = packages.split(write_files(tmp_path, files), ["py"], 10)
    learned, held = ({word[:3] for word in part.split()} for part in split[:2])
    assert (len(learned), len(held), learned & held) == (36, 4, set())
    assert len(split.learned) + len(split.held) == 40 * 3 * 120
    assert "80 are left out as copies" in split.notes[0]
    assert "old.py" in split.notes[1]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"a.c": "int"}, "has no file that ends in .py"),
        ({"a.py": "x" * 50}, "cannot be divided"),
        ({"a.py": "x", "b.py": "y"}, "has 2 tokens; this run needs 20"),
        ({"a.py": "Genèse".encode("utf-16")}, "cannot be read as UTF-8"),
    ],
)
def test_a_bad_folder_of_text(tmp_path, files, cause):
    with pytest.raises(UsageError, match=cause):
        packages.split(write_files(tmp_path, files), [".py"], 10)
