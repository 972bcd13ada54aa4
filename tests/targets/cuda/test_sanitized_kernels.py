"""compute-sanitizer skips kopt's own kernels, and none of the user's, whatever they are called."""

import re

import pytest

from benchmarks.cases import laid_out
from benchmarks.harness import ROOT, judge, open_device, prepare
from kopt_daemon.core.build import Program
from kopt_daemon.core.device import DeviceFacts
from kopt_daemon.core.outcome import GateOptions
from kopt_daemon.devices.support_kernels import gpu_support
from kopt_daemon.targets.cuda.sanitizing import run_sanitizers
from kopt_daemon.toolchain.nvrtc import compile_program

RECORDER = """#!/bin/sh
printf '%s\\n' "$@" > "$(dirname "$0")/$2"
echo "========= ERROR SUMMARY: 0 errors"
"""
NEIGHBOURS = """LINKAGE __global__ void NAME(const float* x, float* y, int n) {
    __shared__ float tile[32];
    int i = blockIdx.x * 32 + threadIdx.x;
    tile[threadIdx.x] = i < n ? x[i] : 0.0f;
    __syncthreads();
    if (i < n) y[i] = tile[threadIdx.x ^ 1];
}
void launch(const float* x, float* y, int n) { NAME<<<(n + 31) / 32, 32>>>(x, y, n); }
"""
NAMES = [('extern "C"', "kopt_swap"), ("", "kopt_fill")]


def named(linkage, name):
    return NEIGHBOURS.replace("LINKAGE", linkage).replace("NAME", name)


@pytest.mark.parametrize(("linkage", "name"), NAMES)
async def test_the_filter_matches_kopts_mangled_names_alone(linkage, name, tmp_path, monkeypatch):
    (tool := tmp_path / "bin" / "compute-sanitizer").parent.mkdir()
    tool.write_text(RECORDER)
    tool.chmod(0o755)
    own = gpu_support("sm_90").symbols
    binary = compile_program(Program(text=named(linkage, name).split("void launch")[0], names=(name,)), "sm_90")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    await run_sanitizers(DeviceFacts(id="0", name="GPU"), [(binary, [])], [(binary, [])])
    words = tool.with_name("memcheck").read_text().splitlines()
    pattern = words[words.index("--kernel-name-exclude") + 1].removeprefix("regex=")
    assert not re.search(pattern, binary.entry)
    assert {each for each, symbol in own.items() if re.search(pattern, symbol)} == own.keys() - {name}


@pytest.mark.parametrize("executor", [pytest.param("0", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize(("linkage", "name"), NAMES)
@pytest.mark.asyncio(loop_scope="module")
async def test_a_race_is_found_in_a_kernel_named_like_kopts(compare, linkage, name):
    """One warp runs in step, so only racecheck sees that the barrier is gone."""
    edit = ("__syncthreads();", 'asm volatile("" ::: "memory");')
    outcome = await compare(named(linkage, name), edit, shapes="n=4096", sanitizer=True)
    assert outcome.verdict == "wrong", outcome
    assert "racecheck" in outcome.reason


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "is_right"), [("causal-scores", True), ("fused-classifier", False)])
async def test_what_only_a_gpu_misjudged(name, is_right, tmp_path):
    """A wide load of ptxas's own that ends past dynamic shared memory, and a race at a guarded label."""
    original, candidate = laid_out(ROOT / "benchmarks" / "blind_set" / name, tmp_path)
    async with open_device("0") as executor:
        outcome = await judge(executor, await prepare(executor, original), candidate.read_text(), GateOptions())
    assert outcome.rejected != is_right, outcome.reason
