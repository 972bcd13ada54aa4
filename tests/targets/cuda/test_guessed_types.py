"""Where nothing chooses a template's type, a candidate must work with each plain type that the original works with."""

import pytest

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.usefixtures("short_gate")]


def generic(body, top=""):
    return f"""{top}
template <typename T> __global__ void k(const T* x, T* y, int n) {{
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) {{ {body} }}
}}
template <typename T> void launch(const T* x, T* y, int n) {{ k<T><<<(n + 255) / 256, 256>>>(x, y, n); }}
"""


TRIPLE = "T s = x[i]; y[i] = s * T(3);"


@pytest.mark.parametrize(
    ("original", "edit", "instance"),
    [
        (generic(TRIPLE), ("T s", "float s"), "k<"),
        (generic("y[i] = x[i] / T(4);"), ("/ T(4)", "* (T(1) / T(4))"), "k<int>"),
        (
            generic("T s = x[i]; y[i] = s + s;"),
            ("T s = x[i]", "T s = sizeof(T) == 8 ? T(float(x[i])) : x[i]"),
            "k<double>",
        ),
    ],
    ids=["narrowed", "integer", "double"],
)
async def test_a_rewrite_for_float_alone_is_wrong(compare, original, edit, instance):
    outcome = await compare(original, edit)
    assert (outcome.verdict, f"In `{instance}" in outcome.reason) == ("wrong", True), outcome.reason


@pytest.mark.parametrize(
    ("original", "types"),
    [
        (generic(TRIPLE), ["float", "double", "int"]),
        (generic(TRIPLE, "#include <cuda_fp16.h>"), ["float", "double", "int", "__half"]),
        (generic(f'static_assert(sizeof(T) == 4, "words"); {TRIPLE}'), ["float", "int"]),
        (generic("T s = x[i]; y[i] = s * T(3) * T(0.25);"), ["float", "double"]),
        (generic("T s = sin(0.5 * x[i]); y[i] = s * T(3);"), ["float", "double"]),
        (generic(TRIPLE) + "void f(float* x, float* y, int n) { launch<float>(x, y, n); }", ["float"]),
        (generic(TRIPLE, "// kopt: instance k<float>"), ["float"]),
    ],
    ids=["plain", "half", "does not compile", "gives zeros", "needs floats", "called", "annotated"],
)
async def test_a_right_rewrite_passes_with_each_type_that_works(compare, original, types):
    outcome = await compare(original, ("s * T(3)", "T(3) * s"))
    assert not outcome.rejected, outcome.reason
    assert outcome.coverage.instances == tuple(f"k<{each}>" for each in types)


async def test_two_open_types_are_also_tried_apart(compare):
    original = generic("y[i] = U(x[i]) * U(x[i]);").replace("typename T>", "typename T, typename U>")
    original = original.replace("T* y", "U* y").replace("k<T>", "k<T, U>")
    outcome = await compare(original, ("U(x[i]) * U(x[i])", "U(x[i] * x[i])"))
    assert (outcome.verdict, "k<float, double>" in outcome.reason) == ("wrong", True), outcome.reason
