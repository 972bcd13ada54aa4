"""Integer division and what stands in for it, at the values and sizes where the two part ways."""

import pytest

from kopt_daemon.ptx.traits import indexes_through_floats, is_only_a_divisor
from tests.ptx.traced import compiled
from tests.targets.cuda.cases.test_unusual_inputs import each_element
from tests.targets.cuda.test_gate import assert_wrong

gate = pytest.mark.asyncio(loop_scope="module")


@gate
async def test_exact_multiples_of_a_divisor(compare):
    original = each_element(
        "const int* x, int* y", "y[i] = x[i] / (24 * 3600 * 1000) + (x[i] % (24 * 3600 * 1000) > 0);"
    )
    assert_wrong(await compare(original, ("(x[i] % (24 * 3600 * 1000) > 0)", "(x[i] > 0)")), "86400000")


@gate
async def test_a_large_modulus(compare):
    body = "y[i] = (unsigned long long)x[i] * x[i] % m;"
    original = each_element("const unsigned* x, unsigned* y, unsigned m", body)
    assert_wrong(await compare(original, (body, "unsigned r = x[i] % m; y[i] = r * r % m;")), "m=1000000007")


@gate
async def test_a_grid_computed_in_fp32(compare):
    original = each_element("const char* x, char* y", "y[i] = x[i];")
    assert_wrong(await compare(original, ("(n + 127) / 128", "(int)ceilf(n / 128.0f)")), "n=17203201")


@pytest.mark.parametrize(
    ("body", "through_floats", "is_divisor"),
    [
        ("y[i] = y[i / m];", False, True),
        ("y[i] = y[(int)(i / (float)m)];", True, False),
        ("y[i] = y[i] % m * m;", False, False),
        ("for (int j = 0; j < m; ++j) y[j] = i / m;", False, False),
    ],
)
def test_what_gives_cause_for_those_cases(body, through_floats, is_divisor):
    binary = compiled(f"__global__ void k(int* y, int m) {{ int i = threadIdx.x; {body} }}")
    assert (indexes_through_floats(binary), is_only_a_divisor(binary, 1)) == (through_floats, is_divisor)
