"""Launches that the text does not spell out are cut out and run, or refused with a reason."""

import pytest

from kopt_daemon.core.device import CPU
from kopt_daemon.core.errors import InputError
from kopt_daemon.core.source import Source
from kopt_daemon.source.annotations.parser import read_annotations
from kopt_daemon.source.declarations.kernels import find_kernels
from kopt_daemon.targets.cuda.candidate import prepare_candidate
from kopt_daemon.toolchain.host_compiler import HostCompiler
from kopt_daemon.workload.binding import bind, geometry_of, request_of
from kopt_daemon.workload.routes import routes_to
from tests.workload.planned import FILL, built, prepared

HELPER = """
template <class K, class... A> void launch(K kernel, int count, int threads, A&&... arguments) {
    int blocks = (count + threads - 1) / threads;
    kernel<<<blocks, threads>>>(std::forward<A>(arguments)...);
}"""
RUN = "\nvoid run(float* x, int n, bool flag) {{ {} }}"
OTHER = "__global__ void other(float*, int) {}\n"


def sizes(build):
    geometry = geometry_of(build, dict.fromkeys(build.plan.dimensions, 1000))
    return geometry.grid[0], geometry.block[0]


@pytest.mark.parametrize(
    ("code", "wanted"),
    [
        ("auto k = fill; k<<<(n + 63) / 64, 64>>>(x, n);", (16, 64)),
        ("void (*k)(float*, int) = &fill; k<<<7, 32>>>(x, n);", (7, 32)),
        ("if (flag) { auto k = other; k<<<1, 1>>>(x, n); } else { auto k = fill; k<<<2, 32>>>(x, n); }", (2, 32)),
        ("launch(fill, n, 128, x, n);", (8, 128)),
        ("if (n > 0) launch(&fill,\n n, 32, x, n);", (32, 32)),
        ("int blocks = 2 * n, threads = 50; launch(fill, blocks, threads * 2, x, n);", (20, 100)),
        ("void (*all[])(float*, int) = {other, fill}; all[flag]<<<n / 2, 32>>>(x, n);", (500, 32)),
        ("auto k = fill; if (flag) k = other; (*k)<<<7, 32>>>(x, n);", (7, 32)),
    ],
)
def test_the_real_geometry_is_found_and_held(code, wanted):
    build = built(OTHER + FILL + HELPER + RUN.format(code))
    assert sizes(build) == wanted
    assert build.plan.fixed_geometry


WRAPPED = """
int width(); void choose(void*); extern int limit;
template <class K> void go(K kernel, float* x, int n) {{ {} }}
void run(float* x, int n) {{ go(fill, x, n); }}"""


@pytest.mark.parametrize(
    ("helper", "reason"),
    [
        ("from_a_missing_header(kernel);", "g++ cannot build it alone"),
        ("choose(&kernel); kernel<<<7, 32>>>(x, n);", "a function that kopt cannot record"),
        ("kernel<<<n, 1 + width()>>>(x, n);", "depends on a function that kopt did not build"),
        ("kernel<<<n, limit>>>(x, n);", "`limit`, which another file defines"),
        ("kernel<<<n, (int)x[0]>>>(x, n);", "device memory"),
        ("for (volatile int i = 0; !i;) {} kernel<<<n, 1>>>(x, n);", "still running"),
        ('fclose(fopen(PATH, "w")); kernel<<<n, 1>>>(x, n);', "a function that kopt cannot record"),
        ("kernel<<<clock(), 1>>>(x, n);", "a function that kopt cannot record"),
    ],
)
def test_a_launcher_that_cannot_be_run_gets_a_reason_and_touches_nothing(tmp_path, helper, reason):
    text = FILL + WRAPPED.format(helper.replace("PATH", f'"{tmp_path}/written"'))
    assert reason in prepared(text).reason
    assert not any(tmp_path.iterdir())


CLAMPED = FILL + WRAPPED.format("""static int calls; ++calls; if (getenv("QUIET")) return; printf("%d", n);
    cudaMemsetAsync(x, 0, n * sizeof(float));
    cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, 60000);
    kernel<<<std::min(n, 999), n > 5000 ? 64 : 32, 60000>>>(x, n);
    cudaDeviceSynchronize();""")


def test_a_helper_is_asked_at_each_shape():
    build = built(CLAMPED)
    for n, blocks, threads in ((10, 10, 32), (5000, 999, 32), (5001, 999, 64)):
        launch = bind(build, {"n": n})
        assert (launch.geometry.grid[0], launch.geometry.block[0], launch.memsets[0].size) == (blocks, threads, 4 * n)
        assert request_of(build, {"n": n}).opt_in == 60000


def test_editing_a_kernel_builds_no_host_code_again(monkeypatch):
    before = built(CLAMPED)
    monkeypatch.setattr(HostCompiler, "run", lambda *_: pytest.fail("g++ ran"))
    assert built(f"// A comment.\n{CLAMPED}").fingerprint == before.fingerprint
    assert built(CLAMPED.replace("x[i] = 1;", "\nx[i] = 2;")).fingerprint != before.fingerprint


def test_a_dispatch_inside_a_helper_gives_each_instance_where_it_runs():
    text = """template <int B> __global__ void k(float* x, int n) { if (blockIdx.x < n) x[blockIdx.x] *= B; }
template <class F> void dispatch(int width, F f) {
    switch (width) { case 32: return f(Int<32>{}); case 48: return f(Int<48>{}); default: abort(); }
}
void run(float* x, int n, int width) { dispatch(width, [&](auto w) { k<w.value><<<n, w()>>>(x, n + width); }); }"""
    builds = prepared("template <int N> using Int = std::integral_constant<int, N>;\n" + text).builds
    launches = {each.instance: bind(each, dict.fromkeys(each.plan.dimensions, 100)) for each in builds}
    found = {name: (each.geometry.block[0], each.arguments[1].value) for name, each in launches.items()}
    assert found == {"k<32>": (32, 132), "k<48>": (48, 148)}


@pytest.mark.parametrize(("helper", "routes"), [("kernel<<<n, 32>>>(x, n);", 80), ("choose(&kernel);", 4)])
def test_a_statement_that_cannot_be_run_is_not_tried_for_each_caller(helper, routes):
    text = FILL + WRAPPED.format(helper) + f"\nvoid all(float* x) {{ {'run(x, 9);' * 80} }}"
    kernel = find_kernels(source := Source(path="/nowhere/kernel.cu", text=text))[0]
    assert len(routes_to(source, kernel, read_annotations(source, kernel), CPU)) == routes


def test_a_struct_is_read_from_its_bytes():
    text = """struct Job { float* x; short by; unsigned n; };
__global__ void k(Job job) { if (blockIdx.x < job.n) job.x[blockIdx.x] = job.by; }
static auto pick() { return k; }
void run(float* x, int rows) { Job job = {x, -3}; job.n = rows; job.n *= 2; pick()<<<rows * 2, 1>>>(job); }"""
    fields = bind(built(text), {"rows": 7}).arguments[0].fields
    assert [(offset, each.value) for offset, each in fields[1:]] == [(8, -3), (12, 14)]


PICKED = """void pick(int n, int* blocks, int& threads) {
    if (n < 64) { *blocks = 1; threads = n; return; }
    threads = 64; *blocks = (n + 63) / 64;
}
void run(float* x, int n) { int blocks, threads; pick(n, &blocks, threads); fill<<<blocks, threads>>>(x, n); }"""


def test_a_function_that_sets_the_geometry_is_run_and_the_launch_may_still_change():
    original = prepared(FILL + PICKED)
    candidate = prepare_candidate(original, FILL + PICKED.replace("<<<blocks,", "<<<3 * blocks,"))
    found = [geometry_of(each.builds[0], {"n": n}) for each in (original, candidate) for n in (50, 1000)]
    assert [(each.grid[0], each.block[0]) for each in found] == [(1, 50), (16, 64), (3, 50), (48, 64)]
    assert candidate.builds[0].fingerprint != original.builds[0].fingerprint


def test_later_turns_of_a_loop_run_that_function_again():
    host = """void halve(int n, int& blocks) { blocks = (n + 1) / 2; }
void run(float* x, int n) { int b; halve(n, b); while (b > 1) { fill<<<b, 32>>>(x, n); int m = b; halve(m, b); } }"""
    builds = prepared(FILL + host).builds
    assert [bind(each, {"n": 4096}).geometry.grid[0] for each in builds] == [2048, 512, 4]
    with pytest.raises(InputError):
        bind(builds[1], {"n": 8})


def test_a_table_that_a_loop_reads_gives_no_dimension():
    host = """struct Stage { void (*kernel)(float*, int); int width; };
void run(float* x, int n) { Stage all[] = {{fill, 8}}; for (Stage& s : all) s.kernel<<<n / s.width, 32>>>(x, n); }"""
    assert geometry_of(built(FILL + host), {"n": 80}).grid[0] == 10


def test_a_direct_launch_beside_an_indirect_one_keeps_its_geometry():
    kernel = FILL.replace("__global__", "template <class T> struct Box {};\ntemplate <class T> __global__")
    code = "fill<int><<<1, 32>>>(x, n); auto k = fill<Box<int>>; k<<<2, 32>>>(x, n);"
    assert all(each.plan.fixed_geometry for each in prepared(kernel + RUN.format(code)).builds)


DISPATCHED = """#include <torch/extension.h>
#define CASES(...) {}
#define MY_DISPATCH(TYPE, NAME, ...) AT_DISPATCH_SWITCH(TYPE, NAME, CASES(__VA_ARGS__))
template <class T> __global__ void one(T* y, int n) {{ if (blockIdx.x < n) y[blockIdx.x] = 1; }}
void run(torch::Tensor& y, int n) {{
    MY_DISPATCH(y.scalar_type(), "one", [&] {{ one<scalar_t><<<n, 1>>>(y.data_ptr<scalar_t>(), n); }});
}}"""


@pytest.mark.parametrize("types", [("Float", "Half"), ("Half", "BFloat16"), ("Double",)])
def test_a_projects_dispatch_macro_makes_just_its_types(types):
    cases = " ".join(f"AT_DISPATCH_CASE(at::ScalarType::{each}, __VA_ARGS__)" for each in types)
    instances = [each.instance.lower() for each in prepared(DISPATCHED.format(cases)).builds]
    assert instances == [f"one<{'at::' * ('Half' in each or '16' in each)}{each}>".lower() for each in types]


GRID = (
    "#define BLOCK {}\ndim3 grid_for(size_t n) {{ size_t y = sqrt(n / n); return {{(n + BLOCK - 1) / BLOCK, y}}; }}\n"
)
CALLER = f"#define BLOCK 1\ndim3 grid_for(size_t);\n{FILL}" + RUN.format("fill<<<grid_for(n), 64>>>(x, n);")


def test_a_grid_from_another_file_follows_that_file(tmp_path):
    fingerprints = set()
    for block, blocks in ((64, 16), (500, 2)):
        (tmp_path / "grid.c").write_text(GRID.format(block))
        build = built(CALLER, tmp_path)
        assert sizes(build) == (blocks, 64)
        fingerprints.add(build.fingerprint)
    assert len(fingerprints) == 2


@pytest.mark.parametrize(
    "files",
    [
        {"a.c": GRID.format(64), "b.c": GRID.format(32)},
        {"a.c": "int width = 64;\n" + GRID.format("width")},
        {"a.c": GRID.format(64).replace("dim3 grid_for", "static dim3 grid_for")},
    ],
    ids=["two definitions", "a variable", "static"],
)
def test_a_grid_that_another_file_leaves_open_is_refused(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert "grid_for" in prepared(CALLER, tmp_path).reason


VIEW = """
struct View {
    View(float* data, const long* sizes) : data(data), rows(sizes[0]), width(sizes[1]) {}
    float* data;
    long rows, width;
};
__global__ void ones(View view) {
    long row = blockIdx.x * 64 + threadIdx.x;
    for (long at = 0; row < view.rows && at < view.width; ++at) view.data[row * view.width + at] = 1;
}
void run(float* x, long m, long n) {
    const long sizes[2] = {m, n};
    View view(x, sizes);
    ones<<<(m + 63) / 64, 64>>>(view);
}"""


def test_sizes_that_a_constructor_reads_through_a_pointer_stay_tied_to_the_grid():
    build = built(VIEW)
    rows, width = build.plan.dimensions
    launch = bind(build, {rows: 1000, width: 7})
    assert (launch.geometry.grid[0], launch.buffers[0].count) == (16, 7000)
