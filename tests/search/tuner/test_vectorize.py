"""Which kernels and arrays get wide accesses. test_transformations.py checks the results on the CPU device."""

import re

import pytest

from kopt_daemon.search.tuner.layout import GridAxis, GridLayout
from tests.search.tuner.tuned import BY_NAME, Tuned, normal_draft

INDEX = "int i = blockIdx.x * blockDim.x + threadIdx.x;"
LINE = GridLayout((GridAxis(64, ("n",), 64, follows=0), GridAxis(1), GridAxis(1)))


def rewritten(statements, value="16", item_bytes=4):
    kernel = f"__global__ void k(float* x, float* y, int n, int m) {{\n    {statements}\n}}"
    return BY_NAME["vectorize"](normal_draft(kernel, LINE, item_bytes=item_bytes), value)


def accesses(draft):
    """The arrays that are loaded wide, then those that are stored wide."""
    patterns = (r"= \*reinterpret_cast<.*>\((\w) ", r">\((\w) \+ first\) =")
    return tuple("".join(re.findall(pattern, draft.kernel)) for pattern in patterns)


@pytest.mark.parametrize(
    ("work", "loaded", "stored"),
    [
        ("y[i] = x[i] > 0 ? x[i] : 0;", "x", "y"),
        ("y[i] += x[i];", "xy", "y"),
        ("{ if (x[i] > 0) y[i] = 1; else y[i] = 2; }", "x", "y"),
        ("{ if (x[i] > 0) y[i] = 1; }", "x", ""),
        ("{ if (y[i] < x[i]) y[i] = 1; }", "xy", "y"),
        ("y[i] = x ? x[i] : 0;", "", "y"),
        ("y[i] = i < m && x[i] > 0;", "", "y"),
        ("y[i] = x[i] + x[i / 2];", "", "y"),
        ("atomicAdd(&y[i], x[i]);", "x", ""),
        ("{ float& sum = y[i]; sum += x[i]; }", "x", ""),
        ("{ for (int j = 0; j < m; ++j) y[i] += 1; x[i] = 0; }", "", "x"),
    ],
)
def test_only_an_access_that_always_happens_is_widened(work, loaded, stored):
    assert accesses(rewritten(f"{INDEX}\n    if (i < n) {work}")) == (loaded, stored)


@pytest.mark.parametrize(
    "statements",
    [
        f"{INDEX} y[i] = x[i];",
        f"{INDEX} if (i <= n) y[i] = x[i];",
        f"{INDEX} if (i < n) y[i] = x[i] + threadIdx.x;",
        f"{INDEX} if (i < n) {{ y[i] = 0; i /= 2; x[i] = 0; }}",
        f"{INDEX} if (i < n) y[i] = __shfl_sync(~0u, x[i], 0);",
        f"{INDEX} float v = x[i]; if (i < n + v) y[i] = v;",
        f"{INDEX} atomicAdd(x, 1); if (i < n) y[i] = 0;",
        f"{INDEX} for (int j = i; j < n; j += blockDim.x) y[j] = x[j];",
        f"{INDEX} for (int j = i; j < n; j += blockDim.x * gridDim.x) y[j] = x[j] + i;",
        f"{INDEX} for (int j = i; j < n; j += blockDim.x * gridDim.x) {{ if (x[j] < 0) break; y[j] = 0; }}",
    ],
)
def test_other_forms_are_left_alone(statements):
    assert rewritten(statements) is None


def test_one_buffer_passed_twice_takes_the_narrow_path_only_where_it_would_matter():
    apart = "(size_t)x != (size_t)y"
    assert apart in rewritten(f"{INDEX} if (i < n) {{ y[i] = 1; y[i] += x[i]; }}").kernel
    assert apart not in rewritten(f"{INDEX} if (i < n) y[i] = 2 * x[i];").kernel


@pytest.mark.parametrize(
    ("value", "item_bytes", "lanes"), [("16", 2, 8), ("32", 8, 4), ("8", 8, None), ("32", 16, None)]
)
def test_the_lanes_follow_the_size_of_an_item(value, item_bytes, lanes):
    draft = rewritten(f"{INDEX} if (i < n) y[i] = x[i];", value, item_bytes)
    assert (draft and draft.constants[0]) == (lanes and f"constexpr int kLanes = {lanes};")


async def test_new_names_avoid_the_files_macros(tmp_path):
    macros = "#define T float\n#define lane 1\n#define first 2\n#define aligned 3\n"
    kernel = f"__global__ void k(const T* x, T* y, int n) {{\n    {INDEX}\n    if (i < n) y[i] = 2 * x[i];\n}}\n"
    launcher = "void run(const T* x, T* y, int n) { k<<<(n + 255) / 256, 256>>>(x, y, n); }\n"
    built = await Tuned(tmp_path, macros + kernel + launcher).variant({"vectorize": "16"})
    assert "ld.global.v4" in built.builds[0].binary.ptx
