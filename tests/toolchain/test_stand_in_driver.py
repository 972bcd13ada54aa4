"""The oldest driver that the docs promise, and a card with no virtual memory management."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import kopt_daemon
from kopt_daemon.toolchain import toolkit
from tests.toolchain.test_toolkit import run_on  # noqa: F401

DRIVER_525 = 12000
GRANTED = """
import ctypes
from cuda.bindings import driver
driver.cuInit(0)
print((ctypes.c_char * 65536).in_dll(ctypes.CDLL("libcuda.so.1"), "granted").value.decode())
"""
WITHOUT_TORCH = """import sys, unittest.mock
sys.modules.update(dict.fromkeys(["torch", "torch.utils", "torch.utils._pytree"], unittest.mock.MagicMock()))
"""
STRAY_WRITE = """
from kopt_daemon.devices.cuda.backend import CudaBackend
gpu = CudaBackend(0)
gpu.facts = gpu.facts.model_copy(update={{"virtual_memory": False}}) if {pretend} else gpu.facts
region = gpu.allocate(4096)
gpu.watch([("x", region.address, region.size)], 0)
gpu.memset(region.address + {offset}, 0, 4)
gpu.synchronize()
print("passed")
"""
WRITES = [(4092, "passed"), (4096, "it writes outside its buffers"), (-20000, "it writes outside its buffers")]


def test_driver_525_has_every_entry_point_that_kopt_names(run_on):  # noqa: F811
    sources = Path(kopt_daemon.__file__).parent.rglob("*.py")
    named = {name for path in sources for name in re.findall(r"\bdriver\.(cu[A-Z]\w+)", path.read_text())}
    assert "cuLaunchKernel" in named
    assert named - set(run_on(DRIVER_525, GRANTED).split()) == set()


def test_a_python_call_is_timed_on_driver_525(run_on):  # noqa: F811
    code = "from kopt_daemon.targets.python.runner.monitoring import GpuClock; print(GpuClock().time(int)[0])"
    assert run_on(DRIVER_525, WITHOUT_TORCH + code) == "16000.0"


@pytest.mark.parametrize(("offset", "said"), WRITES)
def test_without_virtual_memory_a_stray_write_is_still_a_fault(run_on, offset, said):  # noqa: F811
    assert run_on(13000, STRAY_WRITE.format(pretend=False, offset=offset)).endswith(said)


@pytest.mark.gpu
@pytest.mark.parametrize(("offset", "said"), WRITES[:2])
def test_padded_memory_on_a_real_card(offset, said):
    command = [sys.executable, "-c", STRAY_WRITE.format(pretend=True, offset=offset)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.stdout + result.stderr).strip().endswith(said)


def test_without_virtual_memory_no_python_code_is_blamed(run_on):  # noqa: F811
    code = "from kopt_daemon.targets.python.runner.shared_memory import *; SharedBuffer(torch.device('cuda'), 1)"
    assert "UnavailableError: This GPU cannot share memory" in run_on(13000, WITHOUT_TORCH + code)


@pytest.mark.parametrize("node", ["/dev/nvgpu/igpu0/ctrl", "/dev/nvhost-ctrl-gpu"])
def test_a_jetson_counts_as_having_a_driver(monkeypatch, node):
    monkeypatch.setattr(Path, "exists", lambda path: str(path) == node)
    assert toolkit.has_driver()
