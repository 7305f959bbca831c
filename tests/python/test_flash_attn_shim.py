"""The distribution in shim/, which stands in for flash-attn."""

import os
import re
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest

from harness import run_python

SHIM = Path(__file__).parents[2] / "shim"


def install(target, scratch):
    """From a copy, since a build leaves files beside its source."""
    source = shutil.copytree(SHIM, scratch, ignore=shutil.ignore_patterns("build", "*.egg-info"))
    offline = "--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"
    run_python("-m", "pip", "install", *offline, "--no-cache-dir", "--target", target, source)


def lay_out(target):
    """What `install` makes, for a GPU's machine, which may have no build backend."""
    project = dict(re.findall(r'^(\w+) = "(.*)"$', (SHIM / "pyproject.toml").read_text(), re.M))
    shutil.copytree(SHIM / "flash_attn", target / "flash_attn")
    about = target / f"flash_attn-{project['version']}.dist-info"
    about.mkdir()
    (about / "top_level.txt").write_text("flash_attn\n")
    (about / "METADATA").write_text(
        "Metadata-Version: 2.1\nName: {name}\nVersion: {version}\nSummary: {description}\n".format(
            **project
        )
    )


def test_a_program_for_flash_attn_runs_unchanged(device, tmp_path, monkeypatch):
    if find_spec("transformers") is None:
        pytest.skip("needs transformers")
    target = tmp_path / "site"
    if device == "cpu":
        install(target, tmp_path / "source")
    else:
        lay_out(target)
    monkeypatch.setenv("PYTHONPATH", str(target), prepend=os.pathsep)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    run_python("flash_attn_user.py", device)
