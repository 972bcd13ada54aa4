"""Exported runners: they build with nvcc, keep the runner contract, and are accepted as input."""

import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from kopt_daemon.core.errors import InputError
from kopt_daemon.core.shape import WeightedShape
from kopt_daemon.core.source import Project, Source
from kopt_daemon.source.declarations.kernels import find_kernels, without_harness
from kopt_daemon.targets.cuda.standalone.export import standalone_runner
from kopt_daemon.workload.binding import bind
from kopt_daemon.workload.prepare import prepare
from tests.support import EXAMPLES

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not installed")

AWKWARD = """
#define BLOCK 64
namespace lib {
__constant__ float taps[4];
struct View { const float* data; int width; };
inline int blocks_for(int n) { return (n + BLOCK - 1) / BLOCK; }
template <typename T, int Step>
__global__ void blend(View in, T* out, float gain) {
    const int i = blockIdx.x * BLOCK + threadIdx.x;
    if (i < in.width) out[i] += gain * in.data[i] * taps[i % 4] + Step;
}
void launch(const float* data, double* out, int width, float gain) {
    View in{data, width};
    cudaMemset(out, 0, width * sizeof(double));
    blend<double, 2><<<blocks_for(width), BLOCK>>>(in, out, gain);
}
}
"""
HANDWRITTEN = """
#include <cstdlib>
#include <cstring>
__global__ void init_input(float* x, int n) { x[threadIdx.x] = n; }
__global__ void double_rows(const float* x, float* y, int B, int N) {
    for (int i = threadIdx.x; i < N; i += blockDim.x) y[blockIdx.x * N + i] = 2 * x[blockIdx.x * N + i];
}
int main(int argc, char** argv) {
    int B = 1024, N = 1024, warmup = 10, rounds = 100;
    for (int i = 1; i < argc; ++i) {
        if (!strcmp(argv[i], "--warmup")) warmup = atoi(argv[++i]);
        else if (!strcmp(argv[i], "--rounds")) rounds = atoi(argv[++i]);
        else if (!strncmp(argv[i], "B=", 2)) B = atoi(argv[i] + 2);
        else if (!strncmp(argv[i], "N=", 2)) N = atoi(argv[i] + 2);
    }
    float *x, *y;
    cudaMalloc(&x, B * N * sizeof(float));
    cudaMalloc(&y, B * N * sizeof(float));
    init_input<<<1, 256>>>(x, B * N);
    for (int i = 0; i < warmup; ++i) double_rows<<<B, 256>>>(x, y, B, N);
    for (int i = 0; i < rounds; ++i) double_rows<<<B, 256>>>(x, y, B, N);
}
"""


def planned(text):
    source = Source(path="/nowhere/kernel.cu", text=text)
    (kernel,) = without_harness(source, find_kernels(source))
    prepared = prepare(source, kernel, Project(), "sm_90")
    assert prepared.builds, prepared.reason
    return prepared


def launch_of(prepared, shape):
    return bind(prepared.builds[0], shape).model_dump(exclude={"buffers": {"__all__": {"axes", "symbol"}}})


def runner_of(prepared):
    shape = {name: 96 + index for index, name in enumerate(prepared.builds[0].plan.dimensions)}
    return standalone_runner(prepared, prepared, [WeightedShape(shape=shape)]), shape


def build(source, arch):
    program = source.with_suffix("")
    subprocess.run(["nvcc", "-std=c++17", f"-arch={arch}", source, "-o", program], check=True)
    return program


def call(program, *flags):
    return subprocess.run([program, *flags], capture_output=True, text=True, check=False)


@pytest.mark.parametrize("example", ["conv2d", "embedding", "histogram", "layernorm", "sgemm", None])
def test_a_runner_is_planned_as_its_original_was(example):
    original = planned((EXAMPLES / f"{example}.cu").read_text() if example else AWKWARD)
    text, shape = runner_of(original)
    assert launch_of(planned(text), shape) == launch_of(original, shape)


def test_a_runner_keeps_what_a_helper_computes_at_the_runs_shapes():
    helper = "template <class K> void go(K k, float* x, int n) { k<<<(n + 9) / 10, 32>>>(x, n / 2); }"
    kernel = "__global__ void mark(float* x, int n) { if (blockIdx.x < n) x[blockIdx.x] = n; }"
    original = planned(f"{kernel}\n{helper}\nvoid run(float* x, int n) {{ go(mark, x, n); }}")
    (name,) = original.builds[0].plan.dimensions
    shapes = [WeightedShape(shape={name: size}) for size in (95, 400)]
    runner = planned(standalone_runner(original, original, shapes))
    assert [launch_of(runner, each.shape) for each in shapes] == [launch_of(original, each.shape) for each in shapes]
    with pytest.raises(InputError, match="runs only where"):
        launch_of(runner, {name: 96})


def test_a_handwritten_runner_is_planned_from_its_main():
    launch = bind(planned(HANDWRITTEN).builds[0], {"B": 3, "N": 5})
    assert ([buffer.count for buffer in launch.buffers], launch.geometry.grid) == ([15, 15], (3, 1, 1))


@needs_nvcc
def test_a_runner_builds_and_refuses_bad_flags(tmp_path):
    source = tmp_path / "runner.cu"
    source.write_text(runner_of(planned(AWKWARD))[0])
    program = build(source, "sm_90")
    for flags, cause in [(["--shape", "n=4"], "Write --shape "), (["--rounds", "0"], "whole number"), (["-x"], "flag")]:
        refused = call(program, *flags)
        assert (refused.returncode, cause in refused.stderr) == (2, True)


def test_an_export_holds_each_trials_record_and_a_runner_that_can_be_tuned(kopt):
    run = kopt.json("tune", kopt.example("transpose_tiled.cu"), "--device", "cpu", "--operator", "flip")
    kopt("export", "flip", "-o", "out")
    records = [json.loads(line) for line in (kopt.folder / "out/experiments.jsonl").read_text().splitlines()]
    assert records == kopt.json("show", "flip")["experiments"]
    best = records[run["offer"]["version"] - 1]
    assert (len(records), best["verdict"], best["changed"]) == (run["trials"], "correct", run["offer"]["method"])
    assert best["configuration"]
    assert best["versions"]["kopt"] == kopt.json("--version")["version"]
    kernels = kopt.json("check", "out/runner.cu")["kernels"]
    conflicts = [any(finding["code"] == "bank-conflict" for finding in kernel["findings"]) for kernel in kernels]
    assert conflicts == [False, True]
    assert kopt.json("tune", "out/runner.cu", "--device", "cpu")["line"] == kernels[0]["line"]


@pytest.mark.gpu
def test_softmax_from_nothing_and_its_runner(kopt):
    pytest.importorskip("torch")
    search = ("--llm", "none", "--no-sanitizer", "--max-seconds", "6")
    run = kopt.json("run", "softmax", "--shapes", "B=1024,N=1024", "--device", "0", *search)
    assert (run["verdict"], run["draft"]["reference"]["author"]) == ("faster", "kopt")
    kopt("export", "softmax", "-o", "out")
    right = kopt.folder / "out/runner.cu"
    wrong = kopt.write("out/wrong.cu", right.read_text().replace("/ total", "/ (1.01f * total)", 1))
    with ThreadPoolExecutor() as pool:
        programs = list(pool.map(build, (right, wrong), [run["device"]["arch"]] * 2))
        flags = ("--check", "--warmup", "2", "--rounds", "20", "--shape", "B=1000", "N=1001")
        good, bad = pool.map(lambda program: call(program, *flags), programs)
    report = json.loads(good.stdout)
    assert (good.returncode, report["correct"], report["shape"]) == (0, True, {"B": 1000, "N": 1001})
    assert report["latency_ms"] > 0
    assert (bad.returncode, json.loads(bad.stdout)["correct"]) == (1, False)
