"""How much compiling, tracing and evaluating a trial takes, by count."""

import pytest

from kopt_daemon.core.build import Binary, Program
from kopt_daemon.core.device import CPU
from kopt_daemon.core.plan import TRACED, Tracing
from kopt_daemon.ptx import footprint
from kopt_daemon.source.slices import special_values
from kopt_daemon.targets.cuda.candidate import prepare_candidate
from kopt_daemon.targets.cuda.coverage import variants
from kopt_daemon.toolchain import nvrtc
from kopt_daemon.workload import binding, dimensions
from kopt_daemon.workload.binding import bind_plan, geometry_of
from kopt_daemon.workload.extents.indices import index_limits
from kopt_daemon.workload.extents.prober import Prober
from kopt_daemon.workload.shapes import ShapeSpace
from tests.workload.planned import built, prepared

FILL = """\
constexpr int kBlock = 64;
template <class T> __global__ void fill(T* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = 7;
}
void run(float* y, int n) { fill<<<(n + kBlock - 1) / kBlock, kBlock>>>(y, n); }
void run(int* y, int n) { fill<<<(n + kBlock - 1) / kBlock, kBlock>>>(y, n); }
"""


@pytest.fixture
def calls(monkeypatch):
    def count(module, name):
        function, seen = getattr(module, name), []
        monkeypatch.setattr(module, name, lambda *given, **named: seen.append(given) or function(*given, **named))
        return seen

    return count


def test_a_new_launch_alone_compiles_no_instance_again(calls):
    original, compiles = prepared(FILL), calls(nvrtc, "_compile")
    candidate = prepare_candidate(original, FILL.replace("= 64", "= 96"))
    assert [geometry_of(build, {"n": 960}).grid for build in candidate.builds] == [(10, 1, 1)] * 2
    older = variants.BuildVariant((), "sm_80", original.project, ())
    assert variants._new_failure(original, candidate, older) is None
    assert [program.names for program, *_ in compiles] == [()]


def test_a_constant_that_the_kernel_shares_with_its_launch_compiles_it_again():
    text = FILL.replace("blockDim.x", "kBlock")
    original = prepared(text)
    candidate = prepare_candidate(original, text.replace("= 64", "= 96"))
    assert all(a.binary.image != b.binary.image for a, b in zip(original.builds, candidate.builds, strict=True))


def test_headers_ahead_of_a_condition_are_precompiled():
    text = "#include <array>\n#if 0\n#include <absent.h>\n#endif\n__global__ void k(int* x) { *x = 1; }"
    assert nvrtc.with_header_prefix(text).startswith("#include <array>\n#pragma nv_hdrstop")
    assert nvrtc.with_header_prefix("#define NDEBUG\n" + text) is None
    assert isinstance(nvrtc.compile_program(Program(text=text, names=("k",)), "sm_90", may_use_nvcc=False), Binary)


def test_rules_that_undo_each_other_are_scanned_once_at_each_shape(calls):
    scans = calls(dimensions, "_repairs")
    for _ in range(3):
        dimensions.Constraints(["width % 7 == 0", "width % 7 == 1"]).satisfy({"width": 702})
    assert 0 < len(scans) <= len({shape["width"] for _, shape, _ in scans})


@pytest.mark.parametrize(("guard", "limit", "most"), [("true", "rows_limit", 12), ("row < e", "e", 60)])
def test_an_unguarded_index_is_not_traced_for_each_dimension(calls, guard, limit, most):
    build = built(
        f"""\
// kopt: arg rows[n] = randint(0, 2)
// kopt: arg x[1024]
__global__ void gather(const int* rows, const float* x, float* y, int n, int a, int b, int c, int d, int e) {{
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n) return;
    int row = rows[i];
    if ({guard}) y[i] = x[row] + a + b + c + d + e;
}}
void run(int* rows, float* x, float* y, int n, int a, int b, int c, int d, int e) {{
    gather<<<(n + 63) / 64, 64>>>(rows, x, y, n, a, b, c, d, e);
}}
"""
    )
    plan = build.plan.with_buffers(each.model_copy(update={"values": None}) for each in build.plan.buffers)
    traces = calls(footprint, "_trace")
    prober = Prober(build.binary, lambda shape: bind_plan(plan, shape), plan.dimensions, frozenset())
    assert index_limits(prober, {}) == {"rows": limit}
    assert len(traces) <= most


def test_a_shape_too_long_to_trace_gives_up_its_largest_size_first(calls):
    build = built(
        """\
__global__ void rows(float* y, int a, int b, int c, int steps) {
    for (int i = 0; i < steps; ++i) y[i * 32 + threadIdx.x] = a + b + c;
}
void run(float* y, int a, int b, int c, int steps) { rows<<<1, 32>>>(y, a, b, c, steps); }
"""
    )
    plan = build.plan.with_buffers(each.model_copy(update={"extent": TRACED}) for each in build.plan.buffers)
    plan = plan.model_copy(update={"tracing": Tracing(symbols=build.binary.symbols)})
    space, traces = ShapeSpace(build.model_copy(update={"plan": plan}), CPU), calls(binding, "covering_footprint")
    assert space.nearest({"a": 3, "b": 5, "c": 7, "steps": 10**6}) == {"a": 3, "b": 5, "c": 7, "steps": 32}
    assert sum(launch.arguments[-1].value == 10**6 for _, launch in traces) == 1


@pytest.mark.parametrize(("old", "new", "kept"), [("T(7)", "T(8)", 1), ("return x;", "return x + 1;", 2)])
def test_a_build_variant_repeats_no_instance_that_it_leaves_alone(old, new, kept):
    helpers = """\
__device__ float adjusted(float x) { return -x; }
__device__ int adjusted(int x) {
#ifdef CHECKED
    return x;
#else
    return (x);
#endif
}
"""
    text = helpers + FILL.replace("y[i] = 7", "y[i] += adjusted(T(7))")
    original = prepared(text)
    (trial,) = variants.prepare_variants(original, prepare_candidate(original, text.replace(old, new)))
    assert [[build.instance for build in side.builds] for side in trial.pair] == [
        ["fill<float>", "fill<int>"][:kept]
    ] * 2


def test_a_kernels_text_is_scanned_once_for_all_its_parameters(calls):
    scans = calls(special_values, "tokens")
    assert [special_values.compared_values("if (mode == 41) f(other);", name) for name in ("mode", "other")] == [
        [41],
        [],
    ]
    assert len(scans) == 1


def test_a_headers_variants_that_compile_alike_are_planned_once(calls, tmp_path):
    branches = {"A": "x + 0", "B": "x * 1", "C": "x + 1", "D": "1 + x"}
    body = "".join(f"#ifdef {name}\n    return {value};\n#endif\n" for name, value in branches.items())
    (tmp_path / "moved.cuh").write_text(f"__device__ int moved(int x) {{\n{body}    return x;\n}}\n")
    text = '#include "moved.cuh"\n' + FILL.replace("y[i] = 7", "y[moved(i) % n] = 7")
    original = prepared(text, tmp_path)
    candidate, plannings = prepare_candidate(original, text.replace("= 7", "= 8")), calls(variants, "prepare")
    assert [each.name for each in variants.prepare_variants(original, candidate)] == ["-DC=1"]
    assert len(plannings) == 1
