"""What a plan lacks is asked for once, and the annotations in the question give a plan."""

import pytest

from kopt_daemon.toolchain.process import find_tool
from tests.workload.planned import built, prepared

INDEX = "int i = blockIdx.x * blockDim.x + threadIdx.x;"


def pasted(text, folder=None, name="kernel.cu"):
    """The lines that the reason ends with, once they are shown to be the quick fix and to work."""
    result = prepared(text, folder, name)
    (edit,) = result.findings[0].quick_fix.edits
    assert result.reason.count("?") == 1 and result.reason.endswith("\n" + edit.text.rstrip())
    assert result.resources and built(text[: edit.span.start] + edit.text + text[edit.span.end :], folder, name)
    return [line.removeprefix("// kopt: ") for line in edit.text.splitlines()]


@pytest.mark.parametrize(
    ("body", "launch"),
    [
        (f"{INDEX} if (i < b) x[i * a] = 1;", "(b + 255) / 256, 256"),
        (f"{INDEX} int all = a * b; if (i >= all) return; x[i] = 1;", "(a * b + 255) / 256, 256"),
        (
            "int i = (blockIdx.x + blockIdx.y * gridDim.x) * blockDim.x + threadIdx.x; if (i < a) x[i] = b;",
            "(a + 255) / 256, 256",
        ),
        (
            f"{INDEX} int j = blockIdx.y * blockDim.y + threadIdx.y; if (j < a && i < b) x[j * b + i] = 1;",
            "dim3((b + 15) / 16, (a + 15) / 16), dim3(16, 16)",
        ),
        (
            "extern __shared__ float s[]; int row = blockIdx.x; s[threadIdx.x] = b; if (row < a) x[row] = *s;",
            "a, 256, 32768",
        ),
    ],
)
def test_the_guessed_launch_follows_the_kernels_indexing(body, launch):
    assert pasted(f"__global__ void k(float* x, int a, int b) {{ {body} }}") == [f"launch <<<{launch}>>>"]


def test_what_each_answer_would_reveal_is_in_the_same_question():
    text = "__constant__ int step;\n__global__ void k(float* at, float* x, int n) { x[(int)at[n - 1] * step] = 1; }"
    assert [line.split("[")[0].split(" <")[0] for line in pasted(text)] == ["launch", "arg step = 1", "arg at", "arg x"]
    assert "its launch geometry, the value of `step` and the extents of `at` and `x`?" in prepared(text).reason


def test_nothing_is_asked_where_no_answer_would_help():
    [finding] = prepared("__global__ void k(float** p) { **p = 1; }").findings
    assert finding.quick_fix is None and "cannot make a value for `p`" in finding.message


@pytest.mark.skipif(find_tool("nvcc") is None, reason="needs nvcc")
def test_a_type_that_kopt_had_to_guess_is_not_held_against_the_kernel(tmp_path):
    text = """template <class T> __global__ void k(T* x) { *x <<= 1; }
template <class T> struct Table { T* x; void run(); };
template <class T> void Table<T>::run() { k<T><<<1, 1>>>(x); }
void f(Table<short> table) { table.run(); }"""
    assert pasted(text, tmp_path) == ["instance k<short>"]


@pytest.mark.skipif(find_tool("nvcc") is None, reason="needs nvcc")
def test_nvcc_names_the_instances_that_another_file_dispatches_to(tmp_path):
    (tmp_path / "units").mkdir()
    (tmp_path / "units/use.cu").write_text('#include "../k.cuh"\nvoid f(float* x) { run<Wide>(x); run<Narrow>(x); }')
    text = """enum Kind { Narrow = 2, Wide = 7 };
static __device__ float twice(float v) { return 2 * v; }
template <Kind K, float (*Op)(float), class T> __global__ void k(T* x) { x[threadIdx.x * K] = Op(1); }
template <class F> void go(F f, float* x) { f<<<1, 1>>>(x); }
template <Kind K> void run(float* x) { go(k<K, twice, float>, x); }
"""
    (tmp_path / "k.cuh").write_text(text)
    assert len(prepared(text, tmp_path, "k.cuh").builds) == 2
    text = text.replace("f<<<1, 1>>>(x);", "void later(void*); later((void*)f);")
    (tmp_path / "k.cuh").write_text(text)
    instances = pasted(text, tmp_path, "k.cuh")[1].removeprefix("instance ").split("; ")
    assert sorted(instances) == ["k<(Kind)2, &twice, float>", "k<(Kind)7, &twice, float>"]
