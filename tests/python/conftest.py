import fcntl
import functools
import os
from types import SimpleNamespace

import pytest
import torch

from harness import DTYPES
from ioattn.cli import main
from ranks import Ranks
from seeds import chosen_seed


@functools.cache
def has_served_gpu():
    return torch.cuda.is_available() and torch.cuda.get_device_capability() >= (7, 5)


def pytest_configure():
    # Workers share the cores; each keeps two threads, so that races can still show.
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    torch.set_num_threads(max(2, torch.get_num_threads() // workers))
    # Some containers turn TF32 on, which would make float32's yardstick a thousand times too lax.
    torch.set_float32_matmul_precision("highest")
    # cuDNN has it on by default. A model's convolution would then round its input to 11 bits, which
    # makes a difference in attention's last bit several times larger in the model's results.
    torch.backends.cudnn.allow_tf32 = False


def pytest_generate_tests(metafunc):
    """A test that takes `device` runs on each; one that also takes `dtype`, in each it serves."""
    if "device" not in metafunc.fixturenames:
        return
    marks = {"cpu": (), "cuda": pytest.mark.gpu}
    if "dtype" in metafunc.fixturenames:
        cases = [
            pytest.param(device, dtype, marks=marks[device], id=f"{device}-{str(dtype)[6:]}")
            for device, dtypes in DTYPES.items()
            for dtype in dtypes
        ]
        metafunc.parametrize(("device", "dtype"), cases)
    else:
        metafunc.parametrize("device", [pytest.param(name, marks=marks[name]) for name in DTYPES])


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_served_gpu():
        if os.environ.get("IOATTN_REQUIRE_GPU") == "1":
            pytest.fail("IOATTN_REQUIRE_GPU=1, but there is no GPU from Turing on", pytrace=False)
        pytest.skip("needs a GPU from Turing on")


def pytest_runtest_teardown():
    # Workers share the GPU too, and what one has cached the others cannot use.
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()


def pytest_terminal_summary(terminalreporter, exitstatus):
    if chosen_seed() and exitstatus != pytest.ExitCode.OK:
        terminalreporter.write_line(f"To draw the same examples: IOATTN_TEST_SEED={chosen_seed()}")


@pytest.fixture(params=[False, True], ids=["full", "causal"])
def causal(request):
    return request.param


@pytest.fixture
def unchecked(monkeypatch):
    """Turns IOATTN_CHECK off, whose checks wait for the GPU and raise where a call gives NaN."""
    monkeypatch.delenv("IOATTN_CHECK", raising=False)


@pytest.fixture
def much_memory(request, tmp_path_factory):
    """Lets one worker at a time run a test that takes some 10 GB."""
    if request.node.get_closest_marker("gpu") and torch.cuda.mem_get_info()[1] < 14 * 2**30:
        pytest.skip("needs a GPU with 16 GB")
    with open(tmp_path_factory.getbasetemp().parent / "ioattn-memory.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        torch.cuda.empty_cache()


@pytest.fixture(scope="session")
def ranks():
    processes = Ranks()
    yield processes
    processes.stop()


@pytest.fixture
def cli(capsys):
    def run(*argv):
        try:
            status = main([str(word) for word in argv])
        except SystemExit as stop:
            status = stop.code
        return SimpleNamespace(status=status, **capsys.readouterr()._asdict())

    return run
