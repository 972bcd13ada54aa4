"""Launches as libraries write them: through helpers, lambdas, macros and tables, with precomputed arguments."""

import pytest

from kopt_daemon.core.errors import InputError
from kopt_daemon.source.launches.routes import UnplannedError
from kopt_daemon.workload import route_builds
from kopt_daemon.workload.binding import bind
from kopt_daemon.workload.planning import Planner
from tests.workload.planned import FILL, built, prepared

HELPER = """
struct Config {
    dim3 grid, block;
    Config(dim3 threads, dim3 blocks) : grid(blocks), block(threads) {}
};
template <class Kernel, class... Args> void launch(Kernel kernel, const Config& config, Args&&... args) {
#ifdef VERBOSE
    puts("launching");
#endif
    kernel<<<config.grid, config.block>>>(std::forward<Args>(args)...);
}
"""
ASSERT = """
void fail(const char* format, ...);
#define MY_ABORT(...) fail(__VA_ARGS__)
#define REQUIRE(x) if (!(x)) abort()
#define MY_ASSERT(x) if (!(x)) MY_ABORT("%s", #x)
"""
SHIFTED = "template <int By> __global__ void shifted(int* x, int n) { if (blockIdx.x < n) x[blockIdx.x] <<= By; }\n"


@pytest.mark.parametrize(
    "body",
    [
        "const Config config = Config(64, (n + 63) / 64); launch(fill, config, x, n);",
        "Config config = {64, (n + 63) / 64}; switch (n) { default: launch(fill, config, x, n); }",
        "launch(fill, Config{64, (n + 63) / 64}, x, n);",
        "CONFIGURE(n); launch(fill, config, x, n);",
        "dim3 grid; COVER(grid, n); fill<<<grid, 64>>>(x, n);",
    ],
)
def test_the_geometry_is_followed_through_constructors_and_macros(body):
    top = "#define COVER(g, n) g.x = (n + 63) / 64\n#define CONFIGURE(n) Config config(64, (n + 63) / 64)\n"
    geometry = bind(built(f"{top}{HELPER}{FILL}void run(float* x, int n) {{ {body} }}"), {"n": 1000}).geometry
    assert (geometry.grid, geometry.block) == ((16, 1, 1), (64, 1, 1))


def test_a_macro_may_declare_the_sizes_and_another_check_them():
    launcher = """struct Tensor { long shape[2]; float* data; };
#define SIZES(t) const long rows = (t) ? (t)->shape[0] : 0; const long cols = (t) ? (t)->shape[1] : 0;
void run(Tensor* t) {
    SIZES(t)
    REQUIRE(cols % 4 == 0);
    fill<<<rows, 64>>>(t->data, cols);
}"""
    plan = built(ASSERT + FILL + launcher).plan
    assert (set(plan.dimensions), plan.assumptions[0]) == ({"rows", "n"}, "n % 4 == 0")


def test_the_compiler_evaluates_a_struct_that_the_host_precomputes():
    text = """#include <limits>
static uint3 divider(size_t d) {
    MY_ASSERT(d < std::numeric_limits<short>::max());
    unsigned bits = 0;
    while ((1u << bits) < d) ++bits;
    return make_uint3(~0u / d, bits, d);
}
__global__ void k(unsigned* x, uint3 by) { x[blockIdx.x] = by.x + by.y + by.z; }
void run(unsigned* x, int n, int width) { k<<<n, 1>>>(x, divider(width)); }"""
    build = built(ASSERT + text)
    fields = bind(build, {"n": 2, "width": 5}).arguments[1].fields
    assert [each.value for _, each in fields] == [(2**32 - 1) // 5, 3, 5]
    with pytest.raises(InputError, match="assertion"):
        bind(build, {"n": 2, "width": 40_000})


def test_an_array_in_a_struct_argument_is_filled():
    text = """struct Ramp { int n; float ends[2]; };
__global__ void k(float* x, Ramp r) { if (blockIdx.x < r.n) x[blockIdx.x] = r.ends[1] - r.ends[0]; }
void run(float* x, int n) { Ramp r; r.n = n; r.ends[0] = 2.5f; r.ends[1] = 4.f; k<<<n, 1>>>(x, r); }"""
    fields = bind(built(text), {"n": 3}).arguments[1].fields
    assert [(offset, each.value) for offset, each in fields] == [(0, 3), (4, 2.5), (8, 4.0)]


@pytest.mark.parametrize(
    "host",
    [
        """void run(int* x, int n, int by) {
            auto go = [&](auto tag) { constexpr int by = decltype(tag)::value; shifted<by><<<n, 1>>>(x, n); };
            switch (by) {
                case 2: go(std::integral_constant<int, 2>{}); break;
                case 5: go(std::integral_constant<int, 5>{}); break;
            }
        }""",
        """template <int By> void run(int* x, int n) { shifted<By><<<n, 1>>>(x, n); }
        typedef void (*Launcher)(int*, int);
        Launcher pick(bool wide) { if (wide) return run<2>; return run<5>; }""",
    ],
    ids=["generic lambda", "table"],
)
def test_each_instance_of_a_dispatch_is_planned(host):
    result = prepared(SHIFTED + host)
    assert ([each.instance for each in result.builds], result.unplanned) == (["shifted<2>", "shifted<5>"], ())


def test_a_function_may_be_a_template_argument():
    text = """__device__ float twice(float v) { return 2 * v; }
template <float (*op)(float)> __global__ void map(float* x) { x[blockIdx.x] = op(x[blockIdx.x]); }
template <float (*op)(float)> void run(float* x, int n) { map<op><<<n, 1>>>(x); }
void all(float* x, int n) { run<twice>(x, n); }"""
    assert built(text).instance == "map<twice>"


BLOCK = "#include <cuda_fp16.h>\nstruct Block { half scale; signed char q[6]; };\n"


@pytest.mark.parametrize(
    ("type", "statement", "element", "size"),
    [
        ("const void*", "y[i] = ((const float*)p)[i] * 2", "f32", 40),
        ("const char*", "y[i] = *(const float*)(p + 4 * i)", "f32", 40),
        ("const unsigned char*", "y[i] = p[i]", "u8", 10),
        ("const void*", "y[i] = (float)((const Block*)p)[i].scale * ((const Block*)p)[i].q[5]", "f16", 80),
        ("const Block*", "y[i] = (float)p[i].scale * p[i].q[0]", "f16", 80),
        ("void*", "((half*)p)[i] = y[i]", "f16", 20),
        ("Block*", "p[i].scale = y[i]; p[i].q[5] = y[i]", "u8", 80),
    ],
)
def test_untyped_memory_holds_what_the_kernel_takes_it_for(type, statement, element, size):
    text = f"""{BLOCK}__global__ void k({type} p, float* y) {{ int i = blockIdx.x; {statement}; }}
void run({type} p, float* y, int n) {{ k<<<n, 1>>>(p, y); }}"""
    buffer = bind(built(text), {"n": 10}).buffers[0]
    assert (buffer.element, buffer.size) == (element, size)


def test_mixed_records_that_are_updated_are_refused():
    """As floats, a wrong small integer would be within any tolerance."""
    text = f"""{BLOCK}__global__ void k(Block* p) {{ p->q[0] += 1; p->scale = (float)p->scale * 3; }}
void run(Block* p) {{ k<<<1, 1>>>(p); }}"""
    assert "cannot make a value for `p`" in prepared(text).reason


def test_an_instance_that_a_switch_on_a_template_argument_never_launches_gets_no_build():
    launcher = """enum Mode { OFF, LOW, HIGH, LATE, OTHER };
template <int M> void run(int* x, int n) {
    switch (M) {
    case OFF: break;
    case LOW: if (n > 9) break;
    case HIGH:
    default: shifted<M><<<n, 1>>>(x, n);
    case LATE: break;
    }
}
void all(int* x, int n) { run<OFF>(x, n); run<LOW>(x, n); run<HIGH>(x, n); run<LATE>(x, n); run<OTHER>(x, n); }"""
    instances = {each.instance for each in prepared(SHIFTED + launcher).builds}
    assert instances == {"shifted<LOW>", "shifted<HIGH>", "shifted<OTHER>"}


@pytest.mark.parametrize("works", [False, True])
def test_many_launches_are_given_up_only_once_a_sample_of_them_has_failed(monkeypatch, works):
    monkeypatch.setattr(route_builds, "_MANY_ROUTES", 4)
    monkeypatch.setattr(route_builds, "_SAMPLES", 2)
    tried, plan = set(), Planner.plan

    def planned(planner, *arguments):
        tried.add(planner.instance)
        if not works or planner.instance == "shifted<0>":
            raise UnplannedError("No extent.")
        return plan(planner, *arguments)

    monkeypatch.setattr(Planner, "plan", planned)
    launches = " ".join(f"shifted<{by}><<<n, 1>>>(x, n);" for by in range(6))
    result = prepared(f"{SHIFTED}void run(int* x, int n) {{ {launches} }}")
    assert (len(result.builds), len(tried)) == ((5, 6) if works else (0, 2))


def test_each_item_of_a_member_that_is_cast_to_integers_is_a_dimension():
    launcher = """struct Node { char settings[64]; float* data; };
void run(Node* node) {
    const int rows = ((const int*)(node->settings))[0];
    const int cols = ((const int *) node->settings)[1];
    fill<<<rows, 64>>>(node->data, rows * cols);
}"""
    launch = bind(built(FILL + launcher), {"rows": 3, "cols": 100})
    assert (launch.geometry.grid[0], launch.buffers[0].count) == (3, 300)
