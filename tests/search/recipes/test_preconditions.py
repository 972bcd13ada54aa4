"""What each recipe takes, and what it refuses although ordinary inputs would show no difference."""

import re

import pytest

from benchmarks.recipes import file_of
from kopt_daemon.core.lexicon import without_comments
from kopt_daemon.search.recipes.fitting import recognized
from kopt_daemon.search.recipes.loop_forms import with_plain_loops
from kopt_daemon.search.recipes.reading import KernelReading
from kopt_daemon.search.tuner.draft import KernelDraft
from kopt_daemon.search.tuner.layout import GridAxis, GridLayout
from kopt_daemon.search.tuner.normal_form import NormalForm

CONSTANTS = {"DIM": 128, "kHeadDim": 64, "2 * kRadius + 1": 5}
TILES = GridLayout((GridAxis(16, ("cols",), 16), GridAxis(16, ("rows",), 16), GridAxis(1)))


def operations(case, *changes):
    """Of a benchmark's kernel with some text replaced. Nothing is compiled."""
    text = file_of(case).read_text()
    for old, new in zip(changes[::2], changes[1::2], strict=True):
        assert old in text
        text = text.replace(old, new)
    kernel = re.search(r"(?ms)^__global__.*?^}", text)
    form = NormalForm(kernel[0], without_comments(text[: kernel.start()]))
    layout, bins = TILES if case == "tiled" else None, {"bins": ("256", 256)}
    draft = with_plain_loops(KernelDraft(form.kernel, layout, text, bins, {}, form.helpers, (256, 1, 1)))
    return recognized(KernelReading(draft, "xyz", lambda size: int(size) if size.isdecimal() else CONSTANTS.get(size)))


TERM = "acc += A[row * K + k] * B[k * N + col];"
REFUSED = {
    ("sgemm", "gemm"): [
        ("k < K", "k < row && k < K"),
        ("++k", "k += 2"),
        ("acc += A", "if (k != col) acc += A"),
        ("A[row * K + k] *", "fabsf(A[row * K + k]) *"),
        ("A[row * K + k] *", "(int)A[row * K + k] *"),
        ("B[k * N + col]", "B[k * N + N - 1 - col]"),
        ("alpha * acc", "threadIdx.x * acc"),
        (TERM, f"{{ {TERM} acc = fminf(acc, 1e9f); }}"),
        (TERM, "{ float a = A[row * K + k]; if (a > 1e9f) a = 0; acc += a * B[k * N + col]; }"),
        ("blockDim.x + threadIdx.x;", "blockDim.x + threadIdx.x + first;", "int M,", "int first, int M,"),
        ("float acc = 0.0f;", 'float acc = 0.0f; if (K > 99999) printf("long");'),
        ("float acc = 0.0f;", "assert(K < 99999); float acc = 0.0f;"),
        ("float acc = 0.0f;", "float acc = 0.0f;\n#ifdef TWICE\nalpha *= 2;\n#endif"),
    ],
    ("tiled", "gemm"): [
        ("? a[row * inner + t * TILE + tx]", "? fminf(a[row * inner + t * TILE + tx], 1e9f)"),
        ("a[row * inner", "a[first + row * inner", "int rows,", "int first, int rows,"),
        ("total += left", "if (left[ty][i] < 1e9f) total += left"),
        ("total = 0.0f", "total = 1e-30f"),
    ],
    ("causal", "attention"): [
        ("dot / sqrtf(DIM)", "fminf(dot / sqrtf(DIM), 50.0f)"),
        ("acc[d] / total", "acc[d] / (total + 1e-9f)"),
        ("peak = next;", "peak = next; if (total > 99999) break;"),
        ("dot / sqrtf(DIM)", "dot / sqrtf(DIM) + bias[j]", "half* out, int", "half* out, const float* bias, int"),
        ("DIM", "96"),
    ],
    ("conv2d", "stencil"): [
        ("sx < width &&", "sx < width && sx != 99999 &&"),
        ("sy < height", "sy < height - 1"),
        (" && sy >= 0", ""),
        ("dy = -R; dy <= R", "dy = -20; dy <= 20"),
    ],
    ("blur", "stencil"): [("h - 1)", "99999)"), ("max(x + i, 0)", "max(x + i, 1)")],
    ("cumsum", "scan"): [
        ("running = 0.0f", "running = 1e-30f"),
        ("] = running", "] = fminf(running, 1e30f)"),
        ("running += x", "if (i < 99999) running += x"),
    ],
    ("spmv", "sparse-rows"): [
        ("offsets[row + 1]", "offsets[row + 2]"),
        ("sum += values[j] * x[columns[j]];", "{ if (j > 99999) break; sum += values[j] * x[columns[j]]; }"),
        ("x[columns[j]]", "y[columns[j]]"),
    ],
    ("softmax", "rows"): [
        ("int i = 0; i < N; ++i", "int i = 0; i < N && total < 9; ++i"),
        ("float total = 0.0f;", 'float total = 0.0f; printf("%f", peak);'),
        ("float total = 0.0f;", "float total = threadIdx.x;"),
    ],
    ("layernorm", "rows"): [
        ("return total;", "return fminf(total, 1e30f);"),
        ("return total;", "return total != total ? 0.0f : total;"),
        ("+= scratch[threadIdx.x + step]", "*= scratch[threadIdx.x + step]"),
        ("float part = 0.0f", "float part = 1e-30f"),
        ("block_sum(part, scratch) / N;", "block_sum(part, scratch) / N + 0 * part;"),
        ("i += blockDim.x", "i += 128"),
    ],
    ("rmsnorm", "rows"): [
        ("if (tid < step)", "if (tid < step && partial[tid] < 1e30f)"),
        ("partial[0] / dim", "partial[1] / dim"),
        ("if (tid == 0) factors[blockIdx.x] =", "factors[blockIdx.x] +="),
        ("* factor * weight", "* factors[blockIdx.x] * weight"),
    ],
    ("quantize", "rows"): [("-INFINITY", "0.5f"), ("x = fmaxf(x, __shfl", "x = fminf(x, __shfl")],
    ("nearest", "rows"): [("cost < best", "cost <= best"), ("at = c;", "at = c + at;")],
    ("count", "reduce"): [
        ("atomicAdd(count, 1);", "count[1] = atomicAdd(count, 1);"),
        ("x[i] > limit", "x[i] > limit * i"),
        ("x[i] > limit", "limit > 0 && x[i] > limit"),
        ("x[i] > limit", "x[i] > limit && *count < 99999"),
    ],
    ("histogram", "histogram"): [("1u", "bytes[i]"), ("bytes[i]]", "bytes[i] + i % 2]")],
}  # fmt: skip


@pytest.mark.parametrize(("case", "operation"), REFUSED)
def test_a_recipe_refuses_a_kernel_that_does_more(case, operation):
    assert operation in operations(case)
    assert [each for each in REFUSED[case, operation] if operation in operations(case, *each)] == []


TREE = re.search(r"(?s)partial\[tid\] = squares.*?\n    }", file_of("rmsnorm").read_text())[0]
SHUFFLES = """for (int k = 16; k > 0; k /= 2) squares += __shfl_down_sync(~0u, squares, k);
    if (tid % 32 == 0) partial[tid / 32] = squares;
    __syncthreads();
    if (tid / 32 == 0) {
        squares = tid < 8 ? partial[tid] : 0.0f;
        for (int k = 16; k > 0; k /= 2) squares += __shfl_down_sync(~0u, squares, k);
        if (tid == 0) partial[0] = squares;
    }
    __syncthreads();"""
LIBRARY = """using Reduce = cub::BlockReduce<float, 256>;
    __shared__ typename Reduce::TempStorage storage;
    __shared__ float all;
    squares = Reduce(storage).Sum(squares);
    if (threadIdx.x == 0) all = squares;
    __syncthreads();"""
ATOMIC = """__shared__ float all;
    if (tid == 0) all = 0;
    __syncthreads();
    atomicAdd(&all, squares);
    __syncthreads();"""
PEAK, TOTAL = "peak = fmaxf(peak, src[i]);", "total += expf(src[i] - peak);"


@pytest.mark.parametrize(
    ("case", "changes", "expected"),
    [
        ("rmsnorm", (TREE, ATOMIC, "partial[0]", "all"), "all = 0;\nall += squares;"),
        ("rmsnorm", (TREE, SHUFFLES), "rsqrtf(squares / dim"),
        ("rmsnorm", (TREE, LIBRARY, "partial[0]", "all"), "all = squares;"),
        ("rmsnorm", ("* weight[i]", "* (weight ? weight[i] : 1)"), "(weight ? weight[i] : 1); }, in_row)"),
        ("rmsnorm", ("weight[i]", "__ldg(&weight[i])"), "factor * weight_i;"),
        ("matvec", (), "if (threadIdx.x == 0) y[row] = dot + bias[row];"),
        ("nearest", (), "at = c;"),
        ("softmax", (PEAK, "peak = src[i] > peak ? src[i] : peak;"), "return b > a ? b : a;"),
        ("softmax", (PEAK, "if (peak < src[i]) peak = src[i];"), "return b > a ? b : a;"),
        ("softmax", ("-FLT_MAX;\n    for (int i = 0", "src[0];\n    for (int i = 1"), "if (i == 0) return;"),
        ("softmax", ("total = 0.0f", "total = 1.0f"), "if (threadIdx.x != 0) total = 0;"),
        ("softmax", (TOTAL, f"{TOTAL}\n    for (int i = 0; i < N; ++i) total -= src[i];"), "!= 0) total = 0;"),
        ("softmax", (TOTAL, "{ dst[i] = expf(src[i] - peak); total += dst[i]; }"), "return dst_i;"),
        ("softmax", ("dst[i] = expf(src[i] - peak) /", "if (i < row) dst[i] = 0; else dst[i] ="), "float dst_i;"),
        ("softmax", ("float total = 0.0f;", "float total = 0.0f; if (peak < 0) return;"), "if (peak < 0) return;"),
    ],
)  # fmt: skip
def test_rows_are_recognized_in_their_usual_spellings(case, changes, expected):
    steps = operations(case, *changes)["rows"]["steps"]
    assert expected in steps and not re.search(r"__shared__|__shfl|Reduce|tid\b", steps)


@pytest.mark.parametrize("value", ["i ? dst[i - 1] : total", "src[i + 1] - src[i]", "src[i] - src[0]"])
def test_a_loop_whose_iterations_may_meet_is_left_to_one_thread(value):
    steps = operations("softmax", "expf(src[i] - peak) / total", value)["rows"]["steps"]
    assert "store(" not in steps and "if (threadIdx.x == 0) {\n    for (" in steps


def test_a_row_is_not_kept_across_a_store_that_may_change_it():
    steps = operations("softmax", "total += expf(src[i] - peak);", "dst[i] = peak;")["rows"]["steps"]
    assert steps.endswith("/ total; }, src);")


def test_other_spellings_of_a_border_and_of_a_compressed_row_are_recognized():
    inside = "if (sx >= 0 && sx < width && sy >= 0 && sy < height) {"
    assert "stencil" in operations(
        "conv2d", inside, "if (sx < 0 || sy < 0 || sx > width - 1 || sy >= height) continue;\n{"
    )
    named = "const int begin = offsets[row], end = offsets[row + 1];\n    for (int j = begin; j < end; j++) {"
    loop = "for (int j = offsets[row]; j < offsets[row + 1]; ++j) sum += values[j] * x[columns[j]];"
    found = operations("spmv", loop, f"{named}\n        int c = columns[j];\n        sum += values[j] * x[c];\n    }}")
    assert found["sparse-rows"]["term"] == "int c = columns[j];\nreturn values[j] * x[c];"


def test_a_sum_in_memory_and_a_threads_own_sum_before_an_atomic_are_recognized():
    loop = "for (int i = 0; i < N; ++i) peak = fmaxf(peak, src[i]);"
    steps = operations(
        "softmax", loop, "for (int i = 0; i < N; ++i) sums[row] += src[i];", "int B,", "float* sums, int B,"
    )
    assert "if (threadIdx.x == 0) sums[row] += sum;" in steps["rows"]["steps"]
    summed = ("    for (size_t", "    unsigned own = 0;\n    for (size_t", "atomicAdd(&bins[bytes[i]], 1u);\n    }")
    found = operations("histogram", *summed, "own += bytes[i];\n    }\n    atomicAdd(bins, own);")
    assert found["reduce"]["term"] == "return value;"
