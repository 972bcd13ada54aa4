"""The rewrites of single expressions: what they write, what they leave alone, and which functions they reach."""

import pytest

from kopt_daemon.search.tuner.draft import KernelDraft
from tests.search.tuner.tuned import BY_NAME, Tuned

HELPERS = "#define HALF 0.5\n#define LOOSE w + w\ntypedef float real;\nstruct P { int x; double d; float f; };"
HELPERS += "\n#define AT(i) y[(i) * 2]"
HEAD = "__global__ void k(float* y, int* c, real* r, P p, float w, double d, int n) {"
HEAD += " int i = threadIdx.x; float v = y[i]; "
LOOP = "for (int j = 0; j < n; ++j) "
SAME = None

CASES = [
    ("multiply-powers", "y[i] = 1 + powf(v, 2);", "y[i] = 1 + v * v;"),
    ("multiply-powers", "y[i] = w / pow(v, 3.0);", "y[i] = w / (v * v * v);"),
    ("multiply-powers", "y[i] = pow(pow(v - w, 2) + w, 0.5f);", "y[i] = sqrtf(square(v - w) + w);"),
    ("multiply-powers", "d = pow(n, 2);", "d = square((double)n);"),
    ("multiply-powers", "d = pow(v, 2.0);", "d = square((double)v);"),
    ("multiply-powers", "y[i] = powf(2, v);", "y[i] = exp2f(v);"),
    ("multiply-powers", "d = pow(d, 12) - pow(d, -6);", "d = power<12>(d) - (1 / power<6>(d));"),
    ("multiply-powers", "c[i] = pow(2, n);", "c[i] = ldexp(1.0, n);"),
    ("multiply-powers", "y[i] = pow(AT(i), 2);", "y[i] = square(AT(i));"),
    ("multiply-powers", "c[i] = pow(10, n);", SAME),
    ("multiply-powers", "y[i] = powf(v, w);", SAME),
    ("multiply-powers", "y[i] = pow(unknown, 2);", SAME),
    ("float-literals", "y[i] = HALF * exp(-2.0 * v);", "y[i] = (float)HALF * exp(-2.0f * v);"),
    ("float-literals", "y[i] *= 1e-3;", "y[i] *= 1e-3f;"),
    ("float-literals", "r[i] = p.f * 0.1;", "r[i] = p.f * real(0.1);"),
    ("float-literals", "y[i] = p.d * 0.1;", SAME),
    ("float-literals", "y[i] = (double)v * 0.1;", SAME),
    ("float-literals", "y[i] = v * 1e-60;", SAME),
    ("float-literals", "d = v * 0.1;", SAME),
    ("float-literals", "float t = v * 0.1; c[i] = t;", SAME),
    ("reciprocals", LOOP + "v += y[j] / (2 * n);", LOOP + "v += y[j] * (1.0f / (2 * n));"),
    ("reciprocals", LOOP + "v += y[j] / 3.0f;", LOOP + "v += y[j] * (1.0f / 3.0f);"),
    ("reciprocals", LOOP + "v += y[j] / (2 * w);", SAME),
    ("reciprocals", LOOP + "v += y[j] / 1e-40f;", SAME),
    ("reciprocals", LOOP + "y[j] /= n;", LOOP + "y[j] *= 1.0f / n;"),
    ("reciprocals", "y[i] = 1.0f / sqrtf(v) + w / sqrt(v);", "y[i] = rsqrtf(v) + w * rsqrt(v);"),
    ("reciprocals", "y[0] = w / v; y[1] = n / v;", SAME),
    ("reciprocals", LOOP + "v += w / y[j];", SAME),
    ("reciprocals", LOOP + "v += j / p.x;", SAME),
    ("reciprocals", LOOP + "v += y[j] / LOOSE;", SAME),
    ("reciprocals", LOOP + "v += y[j] / 4;", SAME),
    ("reciprocals", LOOP + "v += floorf(y[j] / n);", SAME),
    ("reciprocals", LOOP + "{ float t = y[j] / n; c[(int)(t + 1)] = 0; }", SAME),
    ("reciprocals", LOOP + "if (y[j] / n == 1) v = 0;", SAME),
]


@pytest.mark.parametrize(("name", "before", "after"), CASES)
def test_an_expression_is_rewritten_only_where_its_types_and_uses_allow(name, before, after):
    kernel = f"{HEAD}{before} }}"
    result = BY_NAME[name](KernelDraft(kernel, None, kernel, helpers=HELPERS), BY_NAME[name].choices[-1])
    assert (result and result.kernel) == (after and f"{HEAD}{after} }}")


PROGRAM = """\
__device__ float own(float v) { return powf(v, 2); }
__host__ __device__ float common(float v) { return powf(v, 2); }
__global__ void k(const float* x, float* y) { y[threadIdx.x] = own(x[threadIdx.x]) + common(x[0]); }
void run() {
    float *a, *b;
    cudaMalloc(&a, 128);
    cudaMalloc(&b, 128);
    k<<<1, 32>>>(a, b);
    float expected = common(1);
}
"""


@pytest.mark.asyncio
async def test_only_the_kernels_own_helpers_change(tmp_path):
    built = await Tuned(tmp_path, PROGRAM).variant({"multiply-powers": "on", "restrict": "on"})
    wanted = PROGRAM.replace("powf(v, 2)", "v * v", 1).replace("* x, float* ", "* __restrict__ x, float* __restrict__ ")
    assert built.source.text == wanted


@pytest.mark.parametrize("launch", ["k<<<1, 32>>>(a, a);", "k<<<1, 16>>>(b + 16, b);", "b = a; k<<<1, 32>>>(a, b);"])
def test_pointers_that_may_meet_are_not_restricted(tmp_path, launch):
    assert "restrict" not in Tuned(tmp_path, PROGRAM.replace("k<<<1, 32>>>(a, b);", launch)).knobs
