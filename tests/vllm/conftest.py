"""These tests need vLLM, which `make test-vllm` installs. They use the GPU if there is one."""

import os

import pytest
import torch

# The engine then runs in this process, where the tests can watch it.
os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
os.environ["VLLM_NO_USAGE_STATS"] = "1"
if not torch.cuda.is_available():
    os.environ["VLLM_TARGET_DEVICE"] = "cpu"


@pytest.fixture(scope="session", autouse=True)
def platform():
    from cpu_platform import adapt_cpu_platform
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    with pytest.MonkeyPatch.context() as patch:
        if not torch.cuda.is_available():
            adapt_cpu_platform(patch)
        yield
