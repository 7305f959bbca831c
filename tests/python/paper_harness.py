"""Makes the files that experiments read."""

import io
import random

from PIL import Image


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def write_reviews(folder):
    """Their first 32 bytes say nothing of the label, and the others do."""
    generator, files = random.Random(0), {}
    for name in (f"{x}/{y}/{n}" for x in ("train", "test") for y in "ab" for n in range(40)):
        start = "".join(generator.choices("xyz ", k=32))
        files[f"{name}.txt"] = start + name.split("/")[1] * generator.randint(30, 120)
    return write_files(folder, files)


def write_pictures(folder):
    files = {}
    for grey in range(6):
        Image.new("L", (32, 32), 50 * grey).save(content := io.BytesIO(), "png")
        files[f"{grey % 2}/{grey}.png"] = content.getvalue()
    return write_files(folder, files)
