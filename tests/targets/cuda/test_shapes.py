"""Which shapes a kernel is verified and timed at, and the mistakes that only those shapes show."""

from types import SimpleNamespace

import pytest

from kopt_daemon.core.device import CPU
from kopt_daemon.core.errors import InputError
from kopt_daemon.core.expression import evaluate
from kopt_daemon.service.handlers.kernels import describe
from kopt_daemon.workload.dimensions import Constraints
from kopt_daemon.workload.shapes import ShapeSpace, typical_launch
from tests.workload.planned import built, prepared

gate = pytest.mark.asyncio(loop_scope="module")


def kernel(parameters, body, grid, top=""):
    names = ", ".join(each.split()[-1] for each in parameters.split(","))
    return f"""{top}
__global__ void op({parameters}) {{ int i = blockIdx.x * blockDim.x + threadIdx.x; {body} }}
void run({parameters}) {{ op<<<{grid}, 64>>>({names}); }}
"""


PAIRS = kernel(
    "const float* x, float* y, int rows, int n",
    "int m = n / 2, r = blockIdx.y; if (i < m) y[r * m + i] = x[r * n + 2 * i] + x[r * n + 2 * i + 1];",
    "dim3((n / 2 + 63) / 64, rows)",
)
POOL = kernel(
    "const float* x, float* y, int n, int k, int s",
    "if (i >= (n - k) / s + 1) return; float m = 0; for (int j = 0; j < k; ++j) m += x[i * s + j]; y[i] = m;",
    "((n - k) / s + 64) / 64",
)
COPY = kernel(
    "const float* x, float* y, int rows, int n, int ldx, int ldy",
    "if (i < n) y[blockIdx.y * ldy + i] = x[blockIdx.y * ldx + i];",
    "dim3((n + 63) / 64, rows)",
)
UNGUARDED = kernel("const float* x, float* y, int a, int b", "y[i] = x[i];", "(a * b + 63) / 64")
SEEDED = kernel(
    "const float* x, float* y, unsigned long long seed, int n",
    "if (i < n) y[i] = x[i] * ((seed + i) * 0x9E3779B97F4A7C15ull >> 56);",
    "(n + 63) / 64",
)
PEAKS = kernel(
    "const float* x, float* y, int rows, int n",
    "if (i >= rows) return; const float* row = x + (size_t)i * n; float m = row[n - 1];"
    "for (int j = 0; j < n - 1; ++j) m = fmaxf(m, row[j]); y[i] = m;",
    "(rows + 63) / 64",
)
OPEN_BLOCK = """
__global__ void op(const float* x, float* y, int n) {{ {} }}
void run(const float* x, float* y, int n, int threads) {{ op<<<(n + threads - 1) / threads, threads>>>(x, y, n); }}
"""
DOUBLING = OPEN_BLOCK.format("int i = blockIdx.x * blockDim.x + threadIdx.x; if (i < n) y[i] = 2 * x[i];")
PARTIALS = OPEN_BLOCK.format(
    "float s = 0; for (int j = 0; j < blockDim.x; ++j) { int i = blockIdx.x * blockDim.x + j; if (i < n) s += x[i]; }"
    "if (threadIdx.x == 0) y[blockIdx.x] = s;"
).replace("float s = 0;", "if (threadIdx.x) return; float s = 0;")


def space_of(text):
    return ShapeSpace(built(text), SimpleNamespace(max_shared_bytes=48 * 1024))


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        (["a >= b"], {"a": 70, "b": 70, "c": 3}),
        (["a % 4 == 0 && a // 4 >= b"], {"a": 280, "b": 70, "c": 3}),
        (["a == b * c"], {"a": 210, "b": 70, "c": 3}),
        (["a >= b", "a <= 32"], {"a": 5, "b": 5, "c": 3}),
        (["b % c == 0"], {"a": 5, "b": 72, "c": 3}),
    ],
)
def test_a_shape_is_moved_to_satisfy_assumptions(rules, expected):
    assert Constraints(rules).satisfy({"a": 5, "b": 70, "c": 3}) == expected


def test_assumptions_that_contradict_end_the_search():
    shape = Constraints(["a > b", "b > a"]).satisfy({"a": 5, "b": 70})
    assert not evaluate("a > b && b > a", shape)


def test_a_window_is_timed_small():
    assert space_of(POOL).full(2**36) == {"n": 2**26, "k": 3, "s": 2}


def test_strides_are_timed_tight_and_verified_both_ways():
    space = space_of(COPY)
    timed = space.full(2**36)
    assert timed["ldx"] == timed["ldy"] == timed["n"] > 1000
    shapes = [space.nearest(shape) for shape in space.small()]
    assert len({(shape["ldx"] > shape["n"], shape["ldy"] > shape["n"]) for shape in shapes}) == 4


def test_an_assumed_equality_keeps_the_spread_of_shapes():
    text = kernel("float* x, int n, int a, int b", "if (i < a * b) x[i] = n;", "(a * b + 63) / 64")
    space = space_of("// kopt: assume n == a * b" + text)
    shapes = [space.nearest(shape) for shape in space.small()]
    assert len({shape["n"] for shape in shapes}) > 12
    assert space.full(2**36)["n"] > 2**15


def test_check_shows_what_narrows_the_shapes():
    assert describe(prepared(UNGUARDED)).launch.notes == ("It is verified only where `a * b % 64 == 0`.",)


def test_only_the_unknown_buffers_are_named():
    body = "if (i >= n) return; float s = 0; for (int j = at[i]; j < at[j]; ++j) s += x[j]; y[i] = s;"
    text = kernel("const int* at, const float* x, float* y, int n", body, "(n + 63) / 64")
    assert "the extent of `at`, `x`:" in prepared(text).reason


def test_an_annotated_extent_lets_the_others_be_inferred():
    text = kernel("const float* x, float* y, int n, int m", "if (i < n) y[i] = x[i + (1 << m % 20)];", "(n + 63) / 64")
    assert built(text).plan.is_traced
    assert built("// kopt: arg x[n + (1 << m % 20)]" + text).plan.buffers[1].extent == "n"


@gate
@pytest.mark.parametrize(
    ("original", "old", "new"),
    [
        (PAIRS, "x[r * n + 2 * i] +", "x[r * m * 2 + 2 * i] +"),
        (POOL, "j < k", "j < min(k, 3)"),
        (COPY, "y * ldx", "y * n"),
        (COPY, "y * ldx", "y * ldy"),
        (SEEDED, "(seed + i)", "((unsigned)seed + i)"),
        (DOUBLING, "blockDim.x", "256"),
        (PARTIALS, "j < blockDim.x", "j < 256"),
    ],
    ids=["odd size", "window", "stride for width", "one stride for another", "seed", "block size", "partials"],
)
async def test_a_mistake_at_other_shapes_is_found(compare, original, old, new):
    assert (await compare(original, (old, new))).verdict == "wrong"


@gate
async def test_a_16_bit_index_is_tried_where_it_is_negative(compare):
    outcome = await compare(PEAKS, ("row[n - 1]", "row[(short)(n - 1)]"))
    assert outcome.verdict == "wrong"
    assert "n=50003" in outcome.reason
    bounded = ("row[n - 1]", "row[(n - 1) / 8 * 8 + (short)((n - 1) % 8)]")
    assert (await compare(PEAKS, bounded)).verdict in ("correct", "same", "slower", "faster")


@gate
async def test_a_block_size_that_the_original_cannot_take_is_left_out(compare):
    original = DOUBLING.replace("2 * x[i]", "x[i] * blockDim.x")
    assert (await compare(original, ("* blockDim.x;", "* 256;"))).verdict != "wrong"


@gate
async def test_the_verdict_shows_what_narrows_the_shapes(compare):
    outcome = await compare(UNGUARDED, ("= x[i]", "= 1 * x[i]"))
    assert "only where `a * b % 64 == 0`" in outcome.checks[0].detail


@gate
async def test_with_no_working_shape_the_cause_is_given(compare):
    text = kernel("float* y, int n", "if (i < n) y[i + n] = 1;", "(n + 63) / 64", "// kopt: arg y[n]")
    with pytest.raises(InputError, match=r"At n=\d+, for one, a store ends [\d,]+ bytes past the end of `y`"):
        await compare(text, ("= 1", "= 2"))


def test_a_kernel_that_only_computes_is_timed_with_a_full_grid():
    text = kernel("int* total, int limit", "if (i < limit && i % 3 == 0) atomicAdd(total, 1);", "(limit + 63) / 64")
    assert typical_launch(built(text), CPU).shape == {"limit": 2**22}


ELLPACK = kernel(
    "const int* lengths, const float* values, float* y, int n",
    "if (i >= n) return; float sum = 0; for (int j = 0; j < lengths[i]; ++j) sum += values[j * n + i]; y[i] = sum;",
    "(n + 63) / 64",
)


def test_rows_whose_length_nothing_bounds_are_timed_short():
    assert typical_launch(built(ELLPACK), CPU).shape == {"n": 2**21, "lengths_limit": 32}


@gate
async def test_rows_whose_length_nothing_bounds_are_verified_long(compare):
    assert (await compare(ELLPACK, ("j < lengths[i]", "j < min(lengths[i], 64)"))).verdict == "wrong"


def test_the_size_of_an_indexed_table_adds_no_work():
    parameters = "const int* a, const int* b, const float* x, float* y, int n"
    text = kernel(parameters, "if (i < n) y[i] = x[b[a[i]]];", "(n + 63) / 64")
    assert typical_launch(built(text), CPU).shape["n"] >= 2**24


def test_a_count_of_blocks_that_the_caller_gives_covers_the_timed_size():
    text = kernel("float* y, int n", "if (i < n) y[i] = 1;", "count").replace("run(", "run(int count, ")
    shape = typical_launch(built(text), CPU).shape
    assert shape["n"] == 64 * shape["count"] >= 2**24


def test_an_extent_may_be_a_power_of_a_dimension():
    text = kernel(
        "float* x, int bits", "if (i < 1 << bits) x[i] = 1;", "((1 << bits) + 63) / 64", "// kopt: arg x[1 << bits]"
    )
    assert space_of(text).launch({"bits": 5}).buffers[0].count == 32


@gate
async def test_a_setting_at_which_nothing_is_written_is_lowered(compare):
    body = "if (i + (1ll << min(step, 40)) < n) y[i] = x[i];"
    original = kernel("const float* x, float* y, int n, int step", body, "(n + 63) / 64", "// kopt: arg x[n]; y[n]")
    assert (await compare(original, ("= x[i]", "= -x[i]"))).verdict == "wrong"
