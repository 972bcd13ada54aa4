"""Inputs that real callers bring: each original with rewrites that break on them, and rewrites that must pass."""

import pytest

from benchmarks.harness import prepare
from kopt_daemon.ptx.in_place import trace_ordering
from kopt_daemon.workload.binding import bind
from tests.targets.cuda.test_gate import assert_right, assert_wrong

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.usefixtures("short_gate")]

HEADERS = "#include <cfloat>\n#include <cstdint>\n#include <cuda_bf16.h>\n#include <cuda_fp16.h>\n"


def each_element(parameters, body, grid="(n + 127) / 128"):
    names = ", ".join(parameter.split()[-1] for parameter in parameters.split(","))
    return f"""{HEADERS}
__global__ void map({parameters}, int n) {{
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n) return;
    {body}
}}
void launch({parameters}, int n) {{ map<<<{grid}, 128>>>({names}, n); }}
"""


def each_row(body, parameters="const float* x, float* y", element="float"):
    names = ", ".join(parameter.split()[-1] for parameter in parameters.split(","))
    return f"""{HEADERS}
// kopt: assume rows <= 5000 && cols <= 5000
__global__ void per_row({parameters}, int rows, int cols) {{
    int r = blockIdx.x * blockDim.x + threadIdx.x;
    if (r >= rows) return;
    const {element}* row = x + (size_t)r * cols;
    {body}
}}
void launch({parameters}, int rows, int cols) {{ per_row<<<(rows + 31) / 32, 32>>>({names}, rows, cols); }}
"""


UNARY = "const float* x, float* y"
TWO_PASSES = """float top = -INFINITY, sum = 0.0f;
    for (int c = 0; c < cols; ++c) top = fmaxf(top, row[c]);
    for (int c = 0; c < cols; ++c) sum += expf(row[c] - top);"""
ONE_PASS = """float top = -INFINITY, sum = 0.0f;
    for (int c = 0; c < cols; ++c) {
        float next = fmaxf(top, row[c]);
        GUARD
        sum = sum * expf(top - next) + expf(row[c] - next);
        top = next;
    }"""


async def test_masks_in_a_log_sum_exp(compare):
    original = each_row(TWO_PASSES + "y[r] = top + logf(sum);")
    assert_wrong(await compare(original, (TWO_PASSES, ONE_PASS.replace("GUARD", ""))), "x -inf")
    early = "if (next == -INFINITY && c < 256) continue;"
    assert_wrong(await compare(original, (TWO_PASSES, ONE_PASS.replace("GUARD", early))), "leading parts")
    guarded = "if (next == -INFINITY) continue;"
    assert_right(await compare(original, (TWO_PASSES, ONE_PASS.replace("GUARD", guarded))))


async def test_maximum_that_ignores_nan(compare):
    original = each_row("float top = -INFINITY; for (int c = 0; c < cols; ++c) top = fmaxf(top, row[c]); y[r] = top;")
    assert_wrong(await compare(original, ("fmaxf(top, row[c])", "top > row[c] ? top : row[c]")), "x nan")
    assert_wrong(await compare(original, ("-INFINITY", "-FLT_MAX")), "whole of its rows")
    assert_right(await compare(original, ("fmaxf(top, row[c])", "row[c] > top ? row[c] : top")))


async def test_nan_that_depends_on_its_position_is_an_accident(compare):
    loop = "float top = -FLT_MAX; for (int c = 0; c < cols; ++c) top = top > row[c] ? top : row[c]; y[r] = top;"
    edits = ("top > row[c] ? top : row[c]", "fmaxf(top, row[c])"), ("-FLT_MAX", "-INFINITY")
    assert_right(await compare(each_row(loop), *edits))


async def test_maximum_that_keeps_nan_without_testing_for_it(compare):
    choice = "top > row[c] ? top : top <= row[c] ? row[c] : top + row[c]"
    original = each_row(f"float top = -INFINITY; for (int c = 0; c < cols; ++c) top = {choice}; y[r] = top;")
    assert_wrong(await compare(original, (choice, "fmaxf(top, row[c])")), "x nan", "original gives nan")


@pytest.mark.parametrize(
    ("parameters", "old", "new", "phrase"),
    [
        (UNARY, "x[i] < 0.0f ? 0.0f : x[i]", "fmaxf(x[i], 0.0f)", "x nan"),
        (UNARY, "fminf(x[i], 6.0f)", "x[i] < 6.0f ? x[i] : 6.0f + 0.0f * x[i]", "x inf"),
        (UNARY, "copysignf(2.0f, x[i])", "i == 0 ? copysignf(2.0f, x[i]) : x[i] < 0.0f ? -2.0f : 2.0f", "x ±0"),
        (UNARY, "hypotf(x[i], 1.0f)", "sqrtf(x[i] * x[i] + 1.0f)", "products overflow"),
        (
            "const half* x, const half* z, half* y",
            "__float2half(0.5f * (__half2float(x[i]) + __half2float(z[i])))",
            "__hmul(__hadd(x[i], z[i]), __float2half(0.5f))",
            "near the largest half",
        ),
        ("const int* x, const int* z, int* y", "((long long)x[i] + z[i]) / 2", "(x[i] + z[i]) / 2", "full range"),
        (
            "const float* x, const float* y0, float* y, float beta",
            "beta == 0.0f ? x[i] : x[i] + beta * y0[i]",
            "x[i] + beta * y0[i]",
            "beta=0",
        ),
    ],
)
async def test_elementwise_mistake(compare, parameters, old, new, phrase):
    assert_wrong(await compare(each_element(parameters, f"y[i] = {old};"), (old, new)), phrase)


@pytest.mark.parametrize(
    ("parameters", "old", "new"),
    [
        ("const float* x, const bool* keep, float* y", "x[i] * keep[i]", "keep[i] ? x[i] : 0.0f"),
        ("const float* x, const float* z, float* y", "0.75f * x[i] + 0.25f * z[i]", "x[i] + 0.25f * (z[i] - x[i])"),
        ("const int* x, const int* z, int* y", "(x[i] + z[i]) / 2", "((long long)x[i] + z[i]) / 2"),
    ],
)
async def test_elementwise_rewrite_that_differs_only_where_the_original_fails(compare, parameters, old, new):
    assert_right(await compare(each_element(parameters, f"y[i] = {old};"), (old, new)))


async def test_negative_zero_does_not_empty_the_allowance(compare):
    original = each_element(UNARY, "y[i] = i == n - 1 ? -0.0f : x[i] / 3.0f;")
    assert_right(await compare(original, ("x[i] / 3.0f", "x[i] * (1.0f / 3.0f)")))


async def test_output_that_only_a_flag_makes_it_read(compare):
    original = each_element(UNARY + ", bool add", "y[i] = add ? x[i] + y[i] : x[i];")
    original = original.replace("bool add, int n) { map", "int n) { bool add = false; map")
    assert_wrong(await compare(original, ("x[i] + y[i]", "x[i] - y[i]")), "add=1")


async def test_masked_out_elements_may_be_nan(compare):
    body = "float s = 0.0f; for (int c = 0; c < cols; ++c) if (keep[c]) s += row[c]; y[r] = s;"
    original = each_row(body, "const float* x, const bool* keep, float* y")
    assert_wrong(await compare(original, ("if (keep[c]) s += row[c]", "s += keep[c] * row[c]")), "never reads it")
    assert_right(await compare(original, ("if (keep[c]) s += row[c]", "s += keep[c] ? row[c] : 0.0f")))


async def test_padding_with_zeros_may_multiply_what_the_original_reads(compare):
    skipped = "if (i + k >= 8 && i + k - 8 < n) s += w[k] * x[i + k - 8];"
    body = f"float s = 0.0f; for (int k = 0; k < 17; ++k) {skipped} y[i] = fmaxf(s, 0.0f);"
    padded = "s += w[k] * (i + k >= 8 && i + k - 8 < n ? x[i + k - 8] : 0.0f);"
    assert_right(await compare(each_element("const float* x, const float* w, float* y", body), (skipped, padded)))


async def test_size_zero(compare):
    original = each_element(UNARY, "y[i] = 2.0f * x[i];", grid="n / 128 + 1")
    assert_wrong(await compare(original, ("n / 128 + 1", "(n + 127) / 128")), "n=0", "gridDim.x")
    total = each_row("float s = 0.0f; for (int c = 0; c < cols; ++c) s += row[c]; y[r] = s;")
    assert_wrong(await compare(total, ("0.0f; for (int c = 0", "row[0]; for (int c = 1")), "cols=0")


SWAP = "float a = x[2 * i], b = x[2 * i + 1]; y[2 * i] = 2.0f * b; y[2 * i + 1] = a + b;"
RELOADING = "y[2 * i] = 2.0f * x[2 * i + 1]; y[2 * i + 1] = x[2 * i] + x[2 * i + 1];"
RESTRICTED = ("map(const float* x, float* y", "map(const float* __restrict__ x, float* __restrict__ y")


async def test_in_place(compare):
    original = each_element(UNARY, SWAP)
    assert_wrong(await compare(original, (SWAP, RELOADING)), "y the same buffer as x")
    assert_wrong(await compare(original, RESTRICTED), "y the same buffer as x")
    assert_right(await compare(original.replace(*RESTRICTED), (SWAP, RELOADING)))
    assert_right(await compare(each_element(UNARY, "y[i] = 2.0f * x[i];"), RESTRICTED))


async def test_original_that_races_in_place_is_never_run_so(compare):
    original = each_element(UNARY, "y[i] = x[i] + x[min(i + 1, n - 1)];")
    reversed_order = ("if (i >= n) return;", "if (i >= n) return; i = n - 1 - i;")
    assert_right(await compare(original, reversed_order))


@pytest.mark.parametrize(("between", "races"), [("", True), ("__syncwarp();", True), ("__syncthreads();", False)])
async def test_trace_finds_the_race_that_a_lucky_run_hides(executor, tmp_path, between, races):
    (path := tmp_path / "reverse.cu").write_text(f"""
__global__ void reverse(float* x, int rows) {{
    float v = x[blockIdx.x * 64 + 63 - threadIdx.x];
    {between}
    x[blockIdx.x * 64 + threadIdx.x] = v;
}}
void launch(float* x, int rows) {{ reverse<<<rows, 64>>>(x, rows); }}
""")
    build = (await prepare(executor, path)).builds[0]
    assert trace_ordering(build.binary, bind(build, {"rows": 3}), "x").racing == races


async def test_high_word_of_a_key(compare):
    original = each_element("const uint64_t* keys, int* counts", "atomicAdd(&counts[keys[i] >> 32], 1);")
    assert_wrong(await compare(original, ("keys[i] >> 32", "keys[i] >> 32 & 15")), "keys with high bits set")


@pytest.mark.parametrize("element", ["half", "double"])
async def test_one_pass_variance(compare, element):
    real = "double" if element == "double" else "float"
    body = f"""{real} mean = 0, squares = 0;
    for (int c = 0; c < cols; ++c) mean += ({real})row[c];
    mean /= cols;
    for (int c = 0; c < cols; ++c) {{ {real} v = row[c]; squares += (v - mean) * (v - mean); }}
    y[r] = squares / cols;"""
    original = each_row(body, f"const {element}* x, {element}* y", element)
    edits = ("(v - mean) * (v - mean)", "v * v"), ("squares / cols", "squares / cols - mean * mean")
    assert_wrong(await compare(original, *edits))


@pytest.mark.parametrize(
    ("variable", "update"),
    [
        ("struct Pair { int a, b; };\n__device__ Pair totals[4];", "atomicAdd(&totals[i % 4].b, x[i] > 0.0f);"),
        (
            "struct Totals { float sum; int count; };\n__device__ Totals totals;",
            "atomicAdd(&totals.count, x[i] > 0.0f);",
        ),
    ],
)
async def test_device_variable_that_the_host_reads(compare, variable, update):
    original = variable + "\n" + each_element(UNARY, f"y[i] = x[i]; {update}")
    original += "void read(void* to) { cudaMemcpyFromSymbol(to, totals, sizeof totals); }\n"
    assert_wrong(await compare(original, ("x[i] > 0.0f", "x[i] > 0.5f")), "`totals[")
