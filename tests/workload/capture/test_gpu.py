"""Captures real programs on a GPU, and replays what they launched."""

import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.harness import open_device
from kopt_daemon.workload.capture.demangle import demangle
from kopt_daemon.workload.capture.recording import record
from tests.workload.capture.made import compare, prepare

pytestmark = pytest.mark.gpu


@pytest.fixture
def project(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).with_name("programs"), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def captured(nvcc_arguments, command):
    subprocess.run(["nvcc", "-arch=native", *nvcc_arguments.split()], check=True)
    recording = record(command, (), 1 << 20, keep_stdout=True)
    assert (recording.failure, recording.warnings) == (None, ())
    return {demangle(kernel.symbol).name: kernel for kernel in recording.capture.kernels}


async def replayed(executor, path, name):
    prepared = await prepare(executor, path, name)
    assert prepared.builds, prepared.reason
    assert prepared.builds[0].plan.origin == "capture"
    [timing] = await executor.bench(prepared, [prepared.builds[0].plan.shapes[0].shape])
    assert timing.median_us > 0
    return prepared


async def test_a_program_of_many_kinds_of_launch(project):
    kernels = captured("app.cu -o app", ["./app", "1000", "96"])
    assert (kernels["smooth"].launches, kernels["negate"].in_graphs, kernels["negate"].launch.count) == (4, 1, 1)
    assert all(kernel.nanoseconds for kernel in kernels.values())
    async with open_device("0") as executor:
        for name in ("amplify", "invert", "smooth", "sample", "gather", "shift", "halve", "negate"):
            await replayed(executor, project / "app.cu", name)
        spmv = await replayed(executor, project / "app.cu", "spmv")
        assert (await compare(executor, spmv, ("x[columns[k]]", "x[row]"))).verdict == "wrong"
        assert not (await compare(executor, spmv, ("y[row] = sum", "*(y + row) = sum"))).rejected


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
@pytest.mark.parametrize("expandable", [False, True])
async def test_a_launch_on_pytorch_tensors(project, monkeypatch, expandable):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", f"expandable_segments:{expandable}")
    kernels = captured("-shared -Xcompiler -fPIC embed.cu -o embed.so", [sys.executable, "train.py", "./embed.so"])
    assert [name for name, kernel in kernels.items() if kernel.launch] == ["bag_sum"]
    async with open_device("0") as executor:
        prepared = await replayed(executor, project / "embed.cu", "bag_sum")
        assert (await compare(executor, prepared, ("ids[k] * width", "k * width"))).verdict == "wrong"
