"""Cases stand in for the launches that kopt has no plan for, does not verify, or cannot see."""

import pytest

from benchmarks.harness import judge, prepare
from kopt_daemon.core.outcome import GateOptions
from kopt_daemon.core.plan import PlanNote

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.usefixtures("short_gate")]
LOOP = "for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x)"
NO_LOOP = (LOOP, "if (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n)")
RIGHT = ("2.f * x[i]", "(x[i] + x[i])")
FIXED_BLOCK = ("blockDim.x", "256")
BOUNDS = ("void k(", "void __launch_bounds__(256) k(")
OPAQUE = "k<<<tuned(n), 256>>>(x, y, bias, n, 0);"


def launched(other, body="y[i] = 2.f * x[i] + (bias ? bias[i] : 0.f) + (mode == 3 ? 1.f : 0.f);", **parts):
    parts = {"linkage": "", "own": "k<<<(n + 255) / 256, 256>>>(x, y, bias, n, 0);"} | parts
    return f"""{parts["linkage"]} __global__ void k(const float* x, float* y, const float* bias, int n, int mode) {{
    {LOOP} {{ {body} }}
}}
dim3 tuned(int n);
void a(const float* x, float* y, const float* bias, int n) {{ {parts["own"]} }}
void b(const float* x, float* y, const float* bias, int n, int m) {{ {other} }}
"""


NO_MODE = ("mode == 3", "false")
CASES = {
    "opaque grid": (launched(OPAQUE), NO_LOOP),
    "exported": (launched("", linkage='extern "C"'), NO_LOOP),
    "exported block": (launched("", linkage='extern "C"'), FIXED_BLOCK),
    "exported constant": (launched("", linkage='extern "C"'), NO_MODE),
    "macro": (launched(f"\n#define GO {OPAQUE}\nGO"), NO_LOOP),
    "opaque block": (launched("k<<<7, tuned(n)>>>(x, y, bias, n, 0);"), BOUNDS),
    "other block": (launched("dim3 t(128); k<<<tuned(n), t>>>(x, y, bias, n, 0);"), FIXED_BLOCK),
    "constant": (launched(OPAQUE.replace("n, 0", "n, 3")), NO_MODE),
    "variable": (launched(OPAQUE.replace("n, 0", "n, m")), NO_MODE),
    "null": (
        launched(OPAQUE.replace("bias, n, 0", "nullptr, n, 3"), "y[i] = 2.f * x[i] + (mode == 3 ? 0.f : bias[i]);"),
        ("(mode == 3 ? 0.f : bias[i])", "(mode != 3) * bias[i]"),
    ),
    "aliased": (
        launched(OPAQUE.replace("y, bias", "y, y"), "y[i] += 2.f * x[i] + bias[i];"),
        ("+ bias[i];", "; y[i] += bias[i];"),
    ),
    "guard": (
        launched(OPAQUE, own="if (n % 2 == 0) k<<<(n + 255) / 256, 256>>>(x, y, bias, n, 0);"),
        ("i < n;", "i < n / 2 * 2;"),
    ),
}


@pytest.mark.parametrize("name", CASES)
async def test_a_rewrite_that_breaks_only_the_other_launch_is_wrong(compare, name):
    original, edit = CASES[name]
    outcome = await compare(original, edit)
    assert (outcome.verdict, "standing in for" in outcome.reason) == ("wrong", True), outcome.reason
    outcome = await compare(original, RIGHT)
    assert not outcome.rejected, outcome.reason


@pytest.mark.parametrize(
    ("other", "edits"), [("", [NO_LOOP, NO_MODE]), (OPAQUE, [FIXED_BLOCK, BOUNDS, NO_MODE])], ids=["alone", "alike"]
)
async def test_a_rewrite_may_rely_on_what_all_launches_share(compare, other, edits):
    outcome = await compare(launched(other), *edits)
    assert not outcome.rejected, outcome.reason
    assert any(check.name == "stand-ins" for check in outcome.checks) == bool(other)


async def test_nothing_is_owed_at_a_grid_that_the_original_does_not_cover(compare):
    outcome = await compare(launched(OPAQUE).replace(*NO_LOOP), NO_LOOP[::-1])
    assert not outcome.rejected, outcome.reason


async def test_an_output_may_have_a_part_for_each_block(compare):
    original = f"""__global__ void k(const int* x, int* y, int n) {{
    __shared__ int total;
    if (threadIdx.x == 0) total = 0;
    __syncthreads();
    {LOOP} atomicAdd(&total, x[i] & 7);
    __syncthreads();
    if (threadIdx.x == 0) y[blockIdx.x] = total;
}}
dim3 tuned(int n);
void a(const int* x, int* y, int n) {{ k<<<(n + 255) / 256, 256>>>(x, y, n); }}
void b(const int* x, int* y, int n) {{ k<<<tuned(n), 256>>>(x, y, n); }}
"""
    assert (await compare(original, NO_LOOP)).verdict == "wrong"


async def test_a_buffer_that_no_plan_has_leaves_changed_code_unverified(compare):
    outcome = await compare(launched(OPAQUE, own="k<<<(n + 255) / 256, 256>>>(x, y, nullptr, n, 0);"), RIGHT)
    assert (outcome.verdict, "`bias` a buffer of its own" in outcome.reason) == ("unverified", True), outcome.reason


@pytest.mark.parametrize("executor", ["cpu"], indirect=True)
async def test_a_launch_past_the_twelfth_runs_with_its_constant(compare):
    other = "".join(f"k<<<(n + 255) / 256, 256>>>(x, y, bias, n, {mode});" for mode in range(100, 114))
    outcome = await compare(launched(other, "y[i] = x[i] + mode;"), ("+ mode", "+ mode % 113"))
    assert (outcome.verdict, "mode=113" in outcome.reason) == ("wrong", True), outcome.reason


async def test_a_pinned_dimension_gets_other_values(compare):
    original = """__global__ void k(const float* x, float* y, int n, int m) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = 2.f * x[i + m * m * m];
}
void a(const float* x, float* y, int n, int m) { k<<<(n + 255) / 256, 256>>>(x, y, n, m); }
void b(const float* x, float* y) { a(x, y, 768, 3); }
"""
    outcome = await compare(original, ("m * m * m", "27"))
    assert (outcome.verdict, "other values of `m`" in outcome.reason) == ("wrong", True), outcome.reason
    outcome = await compare(original, ("m * m * m", "m * (m * m)"), BOUNDS)
    assert not outcome.rejected, outcome.reason


async def test_any_plan_with_an_unverified_note_gets_other_geometries(executor, tmp_path):
    (path := tmp_path / "kernel.cu").write_text(text := launched(""))
    original = await prepare(executor, path)
    plan = original.builds[0].plan.noting(PlanNote(kind="unverified", text="any shape but the captured one"))
    original = original.model_copy(update={"builds": (original.builds[0].model_copy(update={"plan": plan}),)})
    outcome = await judge(executor, original, text.replace(*NO_LOOP), GateOptions(sanitizer=False))
    assert (outcome.verdict, "standing in for" in outcome.reason) == ("wrong", True), outcome.reason


async def test_a_plan_at_the_programs_size_alone_gets_other_sizes(compare):
    marking = """__global__ void k(const float* at, float* x, int n) {
    x[abs((int)(1000 * at[threadIdx.x])) % n] = 1;
}
int main() { int n = 64; float *a, *x; cudaMalloc(&a, 128); cudaMalloc(&x, n * sizeof(float)); k<<<1, 32>>>(a, x, n); }
"""
    assert (await compare(marking, ("% n]", "& (n - 1)]"))).verdict == "wrong"
    assert not (await compare(marking, ("= 1;", "= 1.0f;"))).rejected
