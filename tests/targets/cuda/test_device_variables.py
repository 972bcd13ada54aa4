"""Every `__device__` variable that a kernel can write is compared, however the write is spelled."""

import pytest

from kopt_daemon.ptx.variables import written_variables
from tests.targets.cuda.test_gate import elementwise

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.usefixtures("short_gate")]
STRUCT = "struct S { float sum; int count; float bins[2]; __device__ void add(float v) { sum += v; } };\n"
BY_POINTER = "__device__ void add(S* s, float v) { s->sum += v; }"


@pytest.mark.parametrize(
    ("top", "write"),
    [
        (f"__device__ S stats;\n{BY_POINTER}", "add(&stats, x[0]);"),
        ("struct P { float a, b; };\nstatic __device__ P stats[3];", "(stats + n % 3)->b = x[0];"),
        ("namespace a { __device__ S stats; }", "a::stats.add(x[0]);"),
        ("namespace { __device__ S stats; }", "S& s = stats; s.sum = x[0];"),
        (
            "__device__ S stats;\n__device__ __noinline__ void set(float* p, float v) { *p = v; }",
            "set(stats.bins, x[0]);",
        ),
        ("__device__ float stats = 2 * 3;", "stats = x[0];"),
        ("__device__ __align__(16) float stats[4];", "stats[1] = x[0];"),
    ],
    ids=["pointer", "static array", "method", "reference", "member array", "initializer", "aligned"],
)
async def test_a_written_variable_is_compared(compare, top, write):
    outcome = await compare(elementwise(f"y[i] = x[i]; if (i == 0) {{ {write} }}", STRUCT + top), ("x[0]", "-x[0]"))
    assert outcome.verdict == "wrong", outcome.reason
    assert "`stats[" in outcome.reason


TABLE = "struct Row { double scale; char step; };\n__device__ Row rows[2] = {{2, 1}, {3, 1}};"
READER = elementwise("const Row* row = &rows[i & 1]; y[i] = x[i] * row->scale;", TABLE)


async def test_a_struct_that_is_only_read_keeps_its_contents(compare):
    outcome = await compare(READER, ("row->scale", "(2.0 + (i & 1))"))
    assert not outcome.rejected, outcome.reason


async def test_a_candidate_may_not_write_it(compare):
    outcome = await compare(READER, ("row->scale;", "row->scale; rows[0].step = 0;"))
    assert (outcome.verdict, "can write `rows`" in outcome.reason) == ("invalid", True)


async def test_inline_ptx_may_hold_several_instructions_on_a_line():
    declared = ".global .align 4 .b8 a[8];\n.global .align 4 .b8 b[8];\n"
    body = "mov.u64 %rd1, a;\nmov.u64 %rd2, b;\n{ .reg .f32 t; ld.global.f32 t, [%rd1]; st.global.f32 [%rd2], t; }"
    assert written_variables(f"{declared}.entry k()\n{{\n{body}\n}}") == {"b"}
