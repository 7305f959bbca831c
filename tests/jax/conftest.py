"""Runs each test on the CPU, and again on a GPU if JAX has one."""

import os

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 4)
# The references would otherwise round float32 to TF32 on a GPU.
jax.config.update("jax_default_matmul_precision", "highest")
# Other processes may need the GPU's memory too.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def pytest_collection_modifyitems(items):
    if os.environ.get("IOATTN_TEST_ALL") != "1":
        for item in items:
            if item.get_closest_marker("exhaustive"):
                item.add_marker(pytest.mark.skip(reason="needs IOATTN_TEST_ALL=1"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def devices(request):
    """Returns the platform's devices, and makes the first of them the default."""
    try:
        found = jax.devices(request.param)
    except RuntimeError:
        if os.environ.get("IOATTN_REQUIRE_GPU") == "1":
            raise
        pytest.skip("JAX finds no GPU")
    with jax.default_device(found[0]):
        yield found
