"""Importing the package, finding the compiler and caching kernels."""

import inspect
import json
import sys

import pytest
import torch

import ioattn
from harness import run_python
from ioattn._native import _core
from ioattn._native import compiler as _compiler
from ioattn._ops import options as _options


def test_system_info():
    info = _core.system_info()
    assert info.version == ioattn.__version__
    assert info.cpu_backend
    assert info.cpu_threads >= 1
    assert len(info.gpus) == torch.cuda.device_count() or torch.version.cuda is None


@pytest.mark.parametrize(
    "function", [ioattn.attention, ioattn.attention_varlen, ioattn.attention_weights]
)
def test_signatures_list_every_option(function):
    parameters = inspect.signature(function).parameters
    own = {"q", "k", "v", "cu_seqlens_q", "cu_seqlens_k", "return_lse", "return_max", "out"}
    own |= {"q_scale", "k_scale", "v_scale", "allow_fp8"}
    assert parameters.keys() - own == _options.Keywords.__optional_keys__
    assert parameters["anchor"].default is None


def test_integrations_come_with_the_package():
    names = "ioattn.compat.flash_attn.flash_attn_func, ioattn.transformers.register"
    assert (
        run_python("-c", f"import ioattn; print(all(map(callable, [{names}])))").strip() == "True"
    )


def test_import_leaves_cuda_alone():
    """Or a forked data loader could not use it."""
    code = (
        "import ioattn, torch;"
        "print(torch.cuda.is_initialized(), any(map(torch._C._cuda_hasPrimaryContext,"
        " range(torch.cuda.device_count()))) if torch.version.cuda else False)"
    )
    assert run_python("-c", code).split() == ["False", "False"]


def test_pytorch_without_the_exchange_table():
    code = "import torch; del torch.Tensor.__dlpack_c_exchange_api__; import ioattn"
    with pytest.raises(AssertionError, match=r"ImportError: PyTorch .* install PyTorch 2\.11"):
        run_python("-c", code)


def test_register_says_how_to_install_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ModuleNotFoundError, match="pip install 'transformers>=5"):
        ioattn.transformers.register()


@pytest.mark.parametrize(
    ("version", "order"), [("12.8", ["cuda_nvrtc", "cu13"]), ("13.0", ["cu13", "cuda_nvrtc"])]
)
def test_compiler_of_pytorchs_own_version_comes_first(tmp_path, monkeypatch, version, order):
    folders = [tmp_path / "nvidia" / name / "lib" for name in order]
    for folder in folders:
        folder.mkdir(parents=True)
    monkeypatch.setattr(torch, "__file__", str(tmp_path / "torch" / "__init__.py"))
    monkeypatch.setattr(torch.version, "cuda", version)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    assert _compiler.compiler_directories() == folders


COUNT_KERNELS = """
import torch
from harness import Shape, random_inputs, run
from ioattn._native import _core

# Autograd's own thread aborts the process if it is still freeing tensors when Python exits.
torch.autograd.set_multithreading_enabled(False)

def counts(shape, **options):
    run(random_inputs(shape, "cuda"), causal=True, **options)
    info = _core.system_info()
    return [info.kernels_compiled, info.kernels_from_disk]

first = counts(Shape(batch=2, queries=1100, keys=1200, heads=4))
print([first, counts(Shape(batch=3, queries=1300, keys=1250, heads=3), scale=0.3, anchor=5)])
"""


@pytest.mark.gpu
def test_kernels_compile_once(tmp_path, monkeypatch):
    monkeypatch.setenv("IOATTN_CACHE_DIR", str(tmp_path))
    cold, new_shape = json.loads(run_python("-c", COUNT_KERNELS))
    compiled, from_disk = cold
    assert compiled >= 2
    assert from_disk == 0
    assert new_shape == cold
    assert json.loads(run_python("-c", COUNT_KERNELS)) == [[0, compiled], [0, compiled]]
