"""Each transformation fires on a kernel that suits it, and not on one a small edit away that it would break."""

import re
from dataclasses import replace

import pytest

from kopt_daemon.core.source import Source
from kopt_daemon.search.tuner.constants import discover_constants
from kopt_daemon.search.tuner.layout import GridAxis, GridLayout
from kopt_daemon.source.declarations.kernels import find_kernels
from tests.search.tuner.tuned import BY_NAME, normal_draft

ONE = GridAxis(1, stated="1")
LINE = GridLayout((GridAxis(128, ("n",), 128, follows=0, stated="128"), ONE, ONE))
PER_ROW = GridLayout((GridAxis(128, ("n",)), ONE, ONE))
FIXED = GridLayout((GridAxis(128, blocks=64, follows=0), ONE, ONE))
PLANE = GridLayout((GridAxis(16, ("n",), 16, follows=0), GridAxis(16, ("m",), 16, follows=1, origin=1), ONE))
TILED = GridLayout((*(GridAxis(16, (size,), 16, threads_name="T", tile_name="T") for size in "nm"), ONE))
HELPERS = (
    "__device__ int lane_id() { int lane = threadIdx.x; return lane; }",
    "__device__ float next(float* state) { return ++state[0]; }",
    "__device__ void bump(float& v) { v += 1; }",
    "__device__ float warp_sum(float v) { for (int o = 16; o; o /= 2) v += __shfl_down_sync(~0u, v, o); return v; }",
    "__device__ float warp_max(float v) { for (int o = 16; o; o /= 2) v = max(v, __shfl_sync(~0u, v, o)); return v; }",
)

I = "int i = blockIdx.x * blockDim.x + threadIdx.x;|"  # noqa: E741
IJ = I + "int j = blockIdx.y * blockDim.y + threadIdx.y;|"
MAP = I + "if (i < n) { y[i] = x[i]; }"
FLIP = IJ + "if (i >= n OR j >= m) return;|y[i * m + j] = x[j * n + i];"
STRIDE = "for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += blockDim.x * gridDim.x) "
TOTAL = f"float s = 0;|{STRIDE}s += x[i];|atomicAdd(y, s);"
TREE = (
    f"__shared__ float p[128];|{I}p[threadIdx.x] = i < n ? x[i] : 0.0f;|"
    "for (int h = blockDim.x / 2; h; h /= 2) { __syncthreads(); "
    "if (threadIdx.x < h) p[threadIdx.x] += p[threadIdx.x + h]; }|"
    "if (threadIdx.x == 0) atomicAdd(y, p[0]);"
)
SHUFFLED = I + "float v = i < n ? x[i] : 0.0f;|v = warp_sum(v);|if (threadIdx.x % 32 == 0) atomicAdd(y, v);"
SHARED_ROW = "for (int c = threadIdx.x; c < m; c += blockDim.x) y[blockIdx.x * m + c] = 0;"
PRODUCT = (
    IJ + "if (i >= n OR j >= m) return;|float s = 0;|for (int k = 0; k < m; ++k) s += x[i * m + k];|y[i * m + j] = s;"
)
ROW = I + (
    "if (i >= n) return;|float s = 0;|for (int c = 0; c < m; ++c) s += x[i * m + c];|"
    "for (int c = 0; c < m; ++c) y[i * m + c] = x[i * m + c] / s;"
)
TILE = (
    "__shared__ float t[T][T];|int a = blockIdx.x * T + threadIdx.x;|int b = blockIdx.y * T + threadIdx.y;|"
    "t[threadIdx.y][threadIdx.x] = x[b * n + a];|__syncthreads();|y[b * n + a] = t[threadIdx.x][threadIdx.y];"
)
BEST = I + (
    "if (i >= n) return;|float v = 0;|float best = 0;|int at = 0;|"
    "for (int c = 0; c < m; ++c) { v = x[i * m + c]; if (v > best) { best = v; at = c; } }|y[i] = at;"
)
EACH_ADDS = STRIDE + "{ atomicAdd(y, x[i]); }"
ROW_SUM = "float s = 0;|for (int c = threadIdx.x; c < m; c += blockDim.x) s += x[c];|atomicAdd(y, s);"
COUNT = I + "if (i < n) atomicAdd(&y[i % 8], x[i]);"

CASES = [
    ("coarsen-by", "x4", LINE, TREE, "+= p[threadIdx.x + h]", "= max(p[threadIdx.x], p[threadIdx.x + h])"),
    ("coarsen-by", "x4", LINE, TREE, "0.0f;|", "0.0f;|p[threadIdx.x] *= p[threadIdx.x];|"),
    ("coarsen-by", "x4", LINE, TREE, "0.0f;|", "0.0f;|p[threadIdx.x] += 1;|"),
    ("coarsen-by", "x4", LINE, TREE, "atomicAdd(y, p[0])", "atomicAdd(y, sqrtf(p[0]))"),
    ("coarsen-by", "x4", LINE, TREE, "threadIdx.x == 0)", "threadIdx.x == 0 && p[0] > 0)"),
    ("coarsen-by", "x4", LINE, TREE, "atomicAdd(y, p[0]);", "{ atomicAdd(y, p[0]); atomicAdd(y + 1, 1); }"),
    ("coarsen-by", "x4", LINE, TREE, ": 0.0f", ": 1.0f"),
    ("coarsen-by", "x4", LINE, SHUFFLED, "warp_sum", "warp_max"),
    ("coarsen-by", "x4", LINE, SHUFFLED, "atomicAdd(y, v)", "atomicAdd(y + (int)v, v)"),
    ("coarsen-by", "x4", LINE, MAP, "if (i < n) ", ""),
    ("coarsen-by", "x4", LINE, "float s = 0;|" + MAP.replace("= x[i]", "= s += x[i]"), "s += x[i]", "m += x[i]"),
    ("coarsen-by", "x4", LINE, MAP, "y[i] = x[i];", "y += i; *y = x[i];"),
    ("coarsen-by", "x4", LINE, MAP, "int i", "atomicAdd(x, 1);|int i"),
    ("coarsen-by", "x4 with loads first", LINE, MAP, "if (i < n) {", "if (i < n) { float v = next(x);"),
    ("stage-store", "8", PLANE, FLIP, "y[i * m + j]", "y[(int)atomicAdd(x, 1)]"),
    ("stage-store", "8", PLANE, FLIP, "= x[", "= lane_id() + x["),
    ("swap-axes", "y", PLANE, FLIP, "x[j * n + i]", "__shfl_xor_sync(~0u, x[j * n + i], 1)"),
    ("swap-axes", "y", PLANE, FLIP, "= x[", "= lane_id() + x["),
    ("block-shape", "64", LINE, MAP, "y[i] = x[i]", "y[i] = x[blockIdx.x]"),
    ("block-shape", "64", LINE, MAP, "y[i] = x[i]", "y[i] = x[threadIdx.x]"),
    ("block-shape", "64", LINE, TREE, "blockDim.x / 2", "64"),
    ("block-shape", "64", LINE, TREE, "atomicAdd(y, p[0])", "y[blockIdx.x] = p[0]"),
    ("block-shape", "64", PER_ROW, SHARED_ROW, "c += blockDim.x", "c += 128"),
    ("block-shape", "64", PER_ROW, SHARED_ROW, "threadIdx.x; c < m; c += blockDim.x",
     "__umul24(blockIdx.x, blockDim.x) + threadIdx.x; c < m; c++"),
    ("block-shape", "64", PER_ROW, SHARED_ROW, "threadIdx.x; c < m; c += blockDim.x) y[",
     "blockDim.x; c; c /= 2) y[threadIdx.x + "),
    ("grid-scale", "2", FIXED, TOTAL, "atomicAdd(y, s)", "y[blockIdx.x * blockDim.x + threadIdx.x] = s"),
    ("vectorize", "16", FIXED, TOTAL, "atomicAdd(y, s)", "y[blockIdx.x * blockDim.x + threadIdx.x] = s"),
    ("vectorize", "16", FIXED, TOTAL, "s += x[i];", "{ s += x[i]; y[i] = s; }"),
    ("vectorize", "16", LINE, MAP, "y[i] = x[i];", "bump(y[i]);"),
    ("register-tile", "2x4", PLANE, PRODUCT, "j >= m)", "j >= m OR j > i)"),
    ("register-tile", "2x4", PLANE, PRODUCT, "j >= m)", "j >= i)"),
    ("register-tile", "4", LINE, BEST, "c < m", "c < i"),
    ("register-tile", "4", LINE, BEST, "at = c;", "at = c; break;"),
    ("register-tile", "4", LINE, BEST, "at = c;", "y[i] += c;"),
    ("register-tile", "4", LINE, BEST, "at = c;", "at = c++;"),
    ("register-tile", "2x4", PLANE, PRODUCT, "x[i * m + k]", "next(x)"),
    ("register-tile", "2x4", PLANE, PRODUCT, "y[i * m + j] = s", "y += i * m;|y[j] = s"),
    ("warp-per-row", "32", LINE, ROW, "s += x[i * m + c]", "s += next(x)"),
    ("warp-per-row", "8", LINE, BEST, "v > best", "v >= best"),
    ("warp-per-row", "8", LINE, BEST, "at = c;", "at = c * 2;"),
    ("warp-per-row", "8", LINE, BEST, "at = c;", "at = c; break;"),
    ("warp-per-row", "8", LINE, BEST, "v = x[i * m + c]", "v = x[i * m + c] - best"),
    ("warp-per-row", "8", LINE, BEST, "v = x[i * m + c]", "v = x[i * m + c] + v"),
    ("warp-per-row", "8", LINE, BEST, "y[i] = at", "y[i] = at + v"),
    ("warp-per-row", "8", LINE, BEST, "float best", "int best"),
    ("shrink-grid", "4", LINE, STRIDE + "y[i] = x[i];", STRIDE, I + "if (i < n) "),
    ("shrink-grid", "4", LINE, I + "for (int j = i; j < n; j += blockDim.x * gridDim.x) y[j] = m;", "= m", "= i"),
    ("merge-atomics", "thread", FIXED, EACH_ADDS, "atomicAdd(y,", "x[i] = atomicAdd(y,"),
    ("merge-atomics", "thread", FIXED, EACH_ADDS, "(y,", "(y + i,"),
    ("merge-atomics", "thread", FIXED, EACH_ADDS, "x[i]);", "x[i] - *y);"),
    ("merge-atomics", "thread", FIXED, EACH_ADDS, "x[i]);", "x[i]); __threadfence();"),
    ("merge-atomics", "thread", FIXED, EACH_ADDS, "x[i]);", "x[i]); if (m) return;"),
    ("merge-atomics", "thread", FIXED, EACH_ADDS, "x[i]);", "x[i]); while (atomicAdd(x, 0.0f) < 1) {}"),
    ("merge-atomics", "warp", LINE, I + "if (i < n) atomicAdd(y + i / m, x[i]);", "i / m", "i"),
    ("vectorize", "16", PLANE, IJ + "if (i < n && j < m) y[j * n + i] = 0;", "j * n + i", "i * m + j"),
    ("vectorize-rows", "16", PER_ROW, SHARED_ROW, "c += blockDim.x", "c += 64"),
    ("vectorize-rows", "16", PER_ROW, SHARED_ROW, "= 0;", "= threadIdx.x;"),
    ("vectorize-rows", "16", PER_ROW, SHARED_ROW, "for", "if (threadIdx.x > m) return;|for"),
    ("vectorize-rows", "16", PER_ROW, SHARED_ROW, "= 0;", "= 0;|y[blockIdx.x * m + threadIdx.x] += 1;"),
    ("vectorize-rows", "16", PER_ROW, ROW_SUM, "atomicAdd(y, s)", "y[threadIdx.x] = s"),
    ("fold-rows", "4", TILED, TILE, "__syncthreads();", "a += 1;|__syncthreads();"),
    ("fold-rows", "4", TILED, TILE, "__syncthreads();|y[b * n + a] =",
     "float v = y[a];|__syncthreads();|y[b * n + a] = v +"),
    ("pad-shared", "1", TILED, TILE, "= t[threadIdx.x][threadIdx.y]", "= ((float*)t)[threadIdx.x]"),
    ("pad-shared", "1", TILED, TILE, "= t[threadIdx.x][threadIdx.y]", "= (&t[0][0])[threadIdx.x]"),
    ("unroll-by", "4", PER_ROW, SHARED_ROW, "for", "#pragma nounroll|for"),
    ("private-bins", "on", LINE, COUNT, "atomicAdd(&y[i % 8], x[i])", "x[i] = atomicAdd(&y[i % 8], 1)"),
]  # fmt: skip


def draft(layout, statements):
    lines = "".join(f"    {line}\n" for line in statements.split("|")).replace(" OR ", " || ")
    kernel = f"__global__ void k(float* x, float* y, int n, int m) {{\n{lines}}}"
    helpers = "".join(each for each in HELPERS if each.partition("(")[0].split()[-1] in statements)
    return normal_draft(kernel, layout, helpers)


@pytest.mark.parametrize(
    ("name", "value", "layout", "suited", "old", "new"),
    CASES,
    ids=[f"{case[0]}: {case[-1]}" for case in CASES],
)
def test_a_transformation_checks_its_own_preconditions(name, value, layout, suited, old, new):
    assert BY_NAME[name](draft(layout, suited), value)
    assert BY_NAME[name](draft(layout, suited.replace(old, new)), value) is None


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("= x[i * m + c] / s", "= y[i * m + c - 1] / s"),
        ("= x[i * m + c] / s", "= x[i * m + c + 1] - x[i * m + c]"),
        ("y[i * m + c] =", "y[i * m + c / 2] ="),
        ("/ s;", "/ s;|x[i] = y[i * m + 5];"),
        (
            "for (int c = 0; c < m; ++c) y[i * m + c] = x[i * m + c] / s;",
            "float* row = y + i * m;|for (int c = 0; c < m; ++c) row[c] = s;|x[i] = y[i * m + 5];",
        ),
        ("c < m; ++c) s", "c < m && s < 9; ++c) s"),
    ],
)
def test_lanes_share_only_the_loops_whose_turns_are_independent(old, new):
    def shared(statements):
        return BY_NAME["warp-per-row"](draft(LINE, statements), "32").kernel.count("c += 32")

    assert (shared(ROW), shared(ROW.replace(old, new))) == (2, 1)


def test_a_sum_stays_in_memory_unless_no_other_pointer_can_see_it():
    summing = draft(LINE, I + "for (int c = 0; c < m; ++c) y[i] += x[c];")
    assert BY_NAME["register-sums"](summing, "on") is None
    assert "y_sum += x[c];" in BY_NAME["register-sums"](replace(summing, has_own_buffers=True), "on").kernel


def test_a_columns_atomics_merge_once_a_thread_has_several_rows():
    rows_first = "|".join(IJ.split("|")[1::-1]) + "|if (i < n && j < m) atomicAdd(&y[i], x[j * n + i]);"
    merged = BY_NAME["merge-atomics"](BY_NAME["coarsen-by"](draft(PLANE, rows_first), "y8"), "thread").kernel
    assert merged.index("int i =") < merged.index("for (") < merged.index("if (y_sum != 0) atomicAdd(&y[i], y_sum);")


def test_bins_are_not_copied_by_a_block_with_several_rows():
    assert BY_NAME["private-bins"](replace(draft(LINE, COUNT), block=(32, 4, 1)), "on") is None


def test_launch_bounds_follow_the_launch_or_allow_any_block():
    assert "__launch_bounds__(128, 1)" in BY_NAME["launch-bounds"](draft(LINE, MAP), "loose").kernel
    assert "__launch_bounds__(1024, 2)" in BY_NAME["launch-bounds"](draft(FIXED, MAP), "full").kernel


def test_an_array_with_a_second_name_stays_narrow():
    twice = draft(LINE, "float* z = y;|" + MAP.replace("y[i] = x[i];", "y[i] = 1; x[i] = z[i];"))
    assert re.findall(r"Pack<float> (\w+)_pack", BY_NAME["vectorize"](twice, "16").kernel) == ["x"]


def test_an_array_that_stays_narrow_is_kept_apart_from_a_pack_that_it_could_be():
    wide = BY_NAME["vectorize"](draft(LINE, MAP.replace("y[i] = x[i];", "if (m) y[i] = 1; x[i] += 2;")), "16")
    assert "(size_t)x != (size_t)y" in wide.kernel


@pytest.mark.parametrize(("size", "found"), [("TILE", ["TILE"]), ("16", [])])
def test_a_tile_is_tuned_only_if_the_grid_follows_it(size, found):
    kernel = "#define TILE 16\n__global__ void k(int* x) { x[blockIdx.x * TILE + threadIdx.x] = 0; }\n"
    source = Source(path="/project/k.cu", text=f"{kernel}void run(int* x, int n) {{ k<<<n / {size}, {size}>>>(x); }}")
    assert [each.name for each in discover_constants(source, find_kernels(source)[0], kernel)] == found
