"""The installed distribution runs the manual's example and its benchmark, and needs no PyTorch."""

import re
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import tomllib

import ioattn_jax
from ioattn_jax import bench

ROOT = Path(__file__).parents[2]


def test_the_versions_agree():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert ioattn_jax.__version__ == version("ioattn-jax") == project["version"]


@pytest.mark.usefixtures("devices")
def test_the_manuals_example_runs_without_pytorch():
    page = (ROOT / "docs/integrations.md").read_text(encoding="utf-8")
    (code,) = re.findall(r"```python\n(import jax\n.*?)```", page, re.S)
    exec(code, {})
    assert not {"torch", "ioattn"} & sys.modules.keys()


@pytest.mark.exhaustive
def test_benchmark(capsys):
    bench.main(["--dims", "64", "--lengths", "512", "--tokens", "512", "--rounds", "1"])
    rows = re.findall(r"^(full|causal) +64 +512 +\S+ +\S+", capsys.readouterr().out, re.M)
    assert rows == ["full", "causal"] * 2
