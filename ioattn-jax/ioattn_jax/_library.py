"""Loads the handlers and the C library beneath them, and registers the handlers with XLA."""

import ctypes
import os
import sys
from pathlib import Path

import jax

#: XLA knows both passes by this name.
TARGET = "ioattn_attention"
#: NVIDIA's wheels, which come with JAX's CUDA plugins, keep NVRTC in these.
_NVRTC_FOLDERS = "nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib"


def _load() -> ctypes.CDLL:
    library = ctypes.CDLL(str(Path(__file__).with_name("libioattn_xla.so")))
    library.ioattn_version.restype = ctypes.c_char_p
    for folder in (Path(root, name) for name in _NVRTC_FOLDERS for root in sys.path if root):
        if os.path.isdir(folder):
            library.ioattn_add_compiler_directory(os.fsencode(folder))
    for platform, handler in ("cpu", library.ioattn_xla_cpu), ("CUDA", library.ioattn_xla_cuda):
        jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(handler), platform=platform)
    return library


VERSION: str = _load().ioattn_version().decode()
