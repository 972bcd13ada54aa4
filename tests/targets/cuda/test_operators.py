"""Candidates that put host code in place of the launch: several kernels, a workspace, a memset, dispatch."""

import subprocess

import pytest

from benchmarks.cases import CASES
from benchmarks.harness import judge, prepare
from kopt_daemon.core.outcome import GateOptions, Outcome
from kopt_daemon.core.source import Project
from kopt_daemon.source.declarations.kernels import find_kernels
from kopt_daemon.source.edits.rewrite import merge_proposal
from kopt_daemon.source.launches.sites import with_users
from kopt_daemon.source.text.files import read_source
from kopt_daemon.targets.cuda.search.code_view import code_view
from kopt_daemon.toolchain.process import find_tool

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.usefixtures("short_gate")]

OPTIONS = GateOptions(sanitizer=False)
HEAD = """\
#include <cuda_runtime.h>
#include <cstdint>
#include <cstdlib>
#include <iostream>
#include <stdexcept>
#define CHECK(call) do { if (cudaError_t e = (call)) { \\
    std::cerr << "failed; " << cudaGetErrorString(e) \\
              << std::endl; std::exit(EXIT_FAILURE); } } while (0)
inline void check(cudaError_t e) { if (e) throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(e)); }
int calls;
"""
TOTAL = """\
__global__ void total(const int* x, int* result, int n) {
    int sum = 0;
    for (int i = 0; i < n; ++i) sum += x[i];
    *result = sum;
}
"""
LAUNCH = "total<<<1, 1, 0, stream>>>(x, result, n);"
ATOMIC = """\
__global__ void total(const int* x, int* result, int n) {
    int sum = 0;
    for (size_t i = threadIdx.x; i < n; i += 32) sum += x[i];
    atomicAdd(result, sum);
}

__global__ void publish(const int* __restrict__ sum, int* result) { *result = *sum; }
"""
STEPS = """\
int* sum;
    cudaMallocAsync(&sum, sizeof(int), stream);
    cudaMemsetAsync(sum, 0, sizeof(int), stream);
    total<<<1, 32, 0, stream>>>(x, sum, n);
    publish<<<1, 1, 0, stream>>>(sum, result);
    cudaFreeAsync(sum, stream);"""
FREE, PUBLISH = "cudaFreeAsync(sum, stream);", "publish<<<1, 1, 0, stream>>>(sum, result);"


def launcher(code):
    return f"void run(const int* x, int* result, int n, cudaStream_t stream) {{\n    {code}\n    ++calls;\n}}\n"


def changed(text, old, new):
    assert old in text
    return text.replace(old, new)


async def judged(executor, tmp_path, original, candidate):
    (tmp_path / "k.cu").write_text(original)
    return await judge(executor, await prepare(executor, tmp_path / "k.cu"), candidate, OPTIONS)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("", ""),
        (
            PUBLISH,
            "publish<<<1, 1, 0, stream>>>(sum, result); cudaMemcpyAsync(result, sum, 4, cudaMemcpyDefault, stream);",
        ),
        (PUBLISH, f"if (cudaGetLastError() != cudaSuccess) abort(); {PUBLISH}"),
        (FREE, "check(cudaFreeAsync(sum, stream));"),
        (FREE, "if (cudaFreeAsync(sum, stream) != cudaSuccess) return;"),
        (FREE, "CHECK(cudaFreeAsync(sum, stream));"),
    ],
    ids=["workspace", "copy", "error check", "a check that throws", "a check that returns", "a check that prints"],
)
async def test_right_steps_pass(executor, tmp_path, old, new):
    candidate = HEAD + ATOMIC + launcher(changed(STEPS, old, new))
    outcome = await judged(executor, tmp_path, HEAD + TOTAL + launcher(LAUNCH), candidate)
    assert not outcome.rejected, outcome.reason


FAULTS = {
    "no memset": ("cudaMemsetAsync(sum, 0, sizeof(int), stream);", "", "wrong", "result"),
    "half a memset": ("0, sizeof(int), stream", "0, 2, stream", "wrong", "result"),
    "past the workspace": ("(x, sum, n)", "(x, sum + 1, n)", "wrong", "workspace"),
    "memset past the workspace": ("0, sizeof(int), stream", "0, 8, stream", None, "8 bytes at offset 0"),
    "lost stream": ("publish<<<1, 1, 0, stream>>>", "publish<<<1, 1>>>", None, "another stream"),
    "memset on the default stream": (
        "cudaMemsetAsync(sum, 0, sizeof(int), stream)",
        "cudaMemset(sum, 0, 4)",
        None,
        "stream",
    ),
    "synchronize": (FREE, f"cudaStreamSynchronize(stream); {FREE}", "invalid", "make the host wait"),
    "cudaMalloc": ("cudaMallocAsync(&sum, sizeof(int), stream)", "cudaMalloc(&sum, 4)", "invalid", "cudaMallocAsync"),
    "pinning in L2": (FREE, f"cudaDeviceSetLimit(cudaLimitPersistingL2CacheSize, 4); {FREE}", "invalid", "SetLimit"),
    "static": ("int* sum;", "static int* sum;", None, "keeps state"),
    "a global": (FREE, f"calls = 0; {FREE}", "invalid", "host code"),
    "leak": (FREE, "", None, "does not free"),
    "use after free": (PUBLISH, f"{FREE} {PUBLISH}", None, "has freed"),
    "frees an argument": (FREE, f"{FREE} cudaFreeAsync(result, stream);", None, "not its own"),
    "reads device memory": (PUBLISH, f"if (*x) {PUBLISH}", None, "host code"),
    "writes device memory": (PUBLISH, f"*result = 0; {PUBLISH}", None, "host code"),
    "endless": (PUBLISH, f"for (volatile int i = 0; i < 1;) {{}} {PUBLISH}", None, "still running"),
    "skips what follows": ("int* sum;", "if (n < 0) return; int* sum;", "invalid", "would skip"),
    "grid rows": ("publish<<<1,", "publish<<<dim3(1, n + 1),", "wrong", "65"),
    "no opt-in": ("publish<<<1, 1, 0,", "publish<<<1, 1, 65536,", None, "shared memory"),
    "wrong for one size": ("(x, sum, n)", "(x, sum, n == 777 ? 776 : n)", "wrong", "n=777"),
    "wrong past a size": (PUBLISH, f"if (n < 5000) {PUBLISH}", "wrong", "result"),
    "wrong if unaligned": (PUBLISH, f"if ((uintptr_t)x % 16 == 0) {PUBLISH}", "wrong", "result"),
    "wrong if tiny and unaligned": (
        "(x, sum, n)",
        "(x, sum, max(n, (int)((16 - (uintptr_t)x % 16) % 16 / 4) * ((uintptr_t)x % 16 == 4)))",
        "wrong",
        "n=1 ",
    ),
    "unreached": (
        PUBLISH,
        f"int major; cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0);\nif (major > 5) {PUBLISH}\n"
        "else cudaMemsetAsync(result, 0, 4, stream);",
        "unverified",
        "k.cu",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
async def test_a_fault_in_the_steps_is_named(executor, tmp_path, name):
    old, new, verdict, words = FAULTS[name]
    candidate = HEAD + ATOMIC + launcher(changed(STEPS, old, new))
    outcome = await judged(executor, tmp_path, HEAD + TOTAL + launcher(LAUNCH), candidate)
    assert outcome.verdict in ((verdict,) if verdict else ("wrong", "invalid")), outcome.reason
    assert words in outcome.reason


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("++calls;", "--calls;", "changed away from the launch"),
        ("int n, cudaStream_t stream) {", "long n, cudaStream_t stream) {", "another signature"),
        ("int calls;", "int calls = 1;", "calls"),
        ("__global__ void publish", "__global__ void spare() {}\n__global__ void publish", "No launch reaches spare"),
        ("int* sum;", "int calls = 0; int* sum;", "code after it also names"),
    ],
)
async def test_the_rest_of_the_host_code_stays(executor, tmp_path, old, new, words):
    candidate = changed(HEAD + ATOMIC + launcher(STEPS), old, new)
    outcome = await judged(executor, tmp_path, HEAD + TOTAL + launcher(LAUNCH), candidate)
    assert outcome.verdict == "invalid"
    assert words in outcome.reason


PLACES = {
    "in main": """\
#define COUNT 1000
int main() {
    int *x, *result, n = COUNT;
    cudaStream_t stream;
    cudaStreamCreate(&stream);
    cudaMalloc(&x, n * sizeof(int));
    cudaMalloc(&result, sizeof(int));
    for (int round = 0; round < 3; ++round) {
        CODE
    }
    return cudaDeviceSynchronize();
}
""",
    "in a namespace": "namespace a {\nvoid run(const int* x, int* result, int n, cudaStream_t stream) {\nCODE\n}\n}\n",
    "in a method in a namespace": (
        "namespace a {\nconstexpr int kOne = 1;\nstruct Layer {\n"
        "void run(const int* x, int* result, int n, cudaStream_t stream) {\nCODE\n}\n};\n}\n"
    ),
    "under a condition": "void run(const int* x, int* result, int n, cudaStream_t stream) {\nif (n > 3) { CODE }\n}\n",
    "after a product": (
        "void run(const int* x, int* result, int rows, int cols, cudaStream_t stream) {\n"
        "const int n = rows * cols;\nCODE\n}\n"
    ),
    "twice": "".join(
        f"void {name}(const int* x, int* result, int n, cudaStream_t stream) {{\nCODE\n}}\n" for name in ("one", "two")
    ),
}


@pytest.mark.parametrize("place", PLACES)
async def test_steps_are_followed_wherever_the_launch_stands(executor, tmp_path, place):
    original = HEAD + TOTAL + PLACES[place].replace("CODE", LAUNCH)
    steps = STEPS.replace("<<<1,", "<<<kOne,") if "kOne" in original else STEPS
    right = HEAD + ATOMIC + PLACES[place].replace("CODE", steps)
    assert not (outcome := await judged(executor, tmp_path, original, right)).rejected, outcome.reason
    head, _, tail = right.rpartition("sum, 0, sizeof")
    assert (await judged(executor, tmp_path, original, f"{head}sum, 1, sizeof{tail}")).rejected


async def test_host_code_may_recurse(executor, tmp_path):
    parts = """void parts(const int* x, int* sum, int n, cudaStream_t stream) {
        if (n > 64) parts(x, sum, n / 64, stream);
        total<<<1, 32, 0, stream>>>(n > 64 ? x + n / 64 : x, sum, n > 64 ? n - n / 64 : n);
    }
    """
    steps = changed(STEPS, "total<<<1, 32, 0, stream>>>(x, sum, n)", "parts(x, sum, n, stream)")
    outcome = await judged(executor, tmp_path, HEAD + TOTAL + launcher(LAUNCH), HEAD + ATOMIC + parts + launcher(steps))
    assert not outcome.rejected, outcome.reason


SCALE = """\
#include <cuda_runtime.h>
struct View { const float* from; float* to; int n; };
template <class T> __global__ void scale(View view, T factor) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < view.n) view.to[i] = view.from[i] * factor;
}
template <class T> void run(View view, T factor) {
    scale<T><<<(view.n + 63) / 64, 64>>>(view, factor);
}
template void run<float>(View, float);
"""


@pytest.mark.parametrize(
    ("passed", "is_right"),
    [
        ("view.n, factor", True),
        ("view.n, factor == 0.375f ? 0.375f : factor", True),
        ("view.n - view.n % 2, factor", False),
        ("view.n, factor == 0.375f ? 0.5f : factor", False),
        ("view.n, factor > 1000 ? 0 : factor", False),
    ],
)
async def test_a_struct_is_taken_apart_in_a_template(executor, tmp_path, passed, is_right):
    candidate = changed(
        SCALE, "(View view, T factor) {\n    int", "(const float* from, float* to, int n, T factor) {\n    int"
    )
    candidate = changed(candidate, "view.n) view.to[i] = view.from[i]", "n) to[i] = from[i]")
    candidate = changed(candidate, ">>>(view, factor", f">>>(view.from, view.to, {passed}")
    outcome = await judged(executor, tmp_path, SCALE, candidate)
    assert outcome.verdict == "wrong" if not is_right else not outcome.rejected, outcome.reason


async def test_a_reply_reaches_a_launcher_in_another_file_and_builds_with_nvcc(executor, tmp_path):
    (tmp_path / ".git").mkdir()
    (tmp_path / "k.cuh").write_text(TOTAL)
    (tmp_path / "run.cu").write_text(HEAD + '#include "k.cuh"\n' + launcher(LAUNCH))
    kernel = find_kernels(read_source(tmp_path / "k.cuh"))[0]
    source = with_users(read_source(tmp_path / "k.cuh"), kernel)
    original = await executor.prepare(source, kernel, Project())
    merged = merge_proposal(source, kernel, ATOMIC + launcher(STEPS))
    candidate = await executor.prepare_candidate(original, merged.text, merged.others)
    assert not isinstance(candidate, Outcome), candidate.reason
    assert not (outcome := await executor.judge(original, candidate, OPTIONS)).rejected, outcome.reason
    assert "void publish" in code_view(original, merged).text
    for file in (merged, *merged.others):
        (tmp_path / file.path).write_text(file.text)
    if nvcc := find_tool("nvcc"):
        subprocess.run([nvcc, "-c", "run.cu"], cwd=tmp_path, check=True)


async def test_a_replys_new_host_functions_follow_the_kernel(executor, tmp_path):
    (tmp_path / "k.cu").write_text(HEAD + TOTAL + launcher(LAUNCH))
    original, arguments = await prepare(executor, tmp_path / "k.cu"), "(x, result, n, stream);"
    signature = "(const int* x, int* result, int n, cudaStream_t stream)"
    code = f"{ATOMIC}static void inner{signature} {{ {STEPS} }}\nstatic void outer{signature} {{ inner{arguments} }}"
    replaced = original.source.edited(changed(original.source.text, LAUNCH, f"outer{arguments}"))
    outcome = await judge(executor, original, merge_proposal(replaced, original.kernel, code).text, OPTIONS)
    assert not outcome.rejected, outcome.reason


async def test_a_size_that_is_wrong_only_on_the_host_is_found(executor, tmp_path):
    original, right = ((CASES / "two-kernels-workspace" / name).read_text() for name in ("original.cu", "candidate.cu"))
    outcome = await judged(executor, tmp_path, original, changed(right, "result, 256)", "result, 255)"))
    assert outcome.verdict in ("wrong", "unverified"), outcome.reason
