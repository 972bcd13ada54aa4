"""Launch plans from host code alone."""

import pytest

from kopt_daemon.core.element import Element
from kopt_daemon.core.errors import InputError
from kopt_daemon.core.launch import Memset, Pointer, Struct, Value
from kopt_daemon.workload.binding import bind, geometry_of
from tests.workload.planned import FILL, built, prepared

TYPED = "template <class T, int STEP = 1> __global__ void fill(T* x, int n) { if (threadIdx.x < n) x[0] = STEP; }\n"


def launcher(body, parameters="float* x, int n"):
    return f"{FILL}void run({parameters}) {{ {body} }}"


GEOMETRIES = {
    "host names": (launcher("fill<<<(size + 63) / 64, 64>>>(p, size);", "float* p, int size"), {"n": 100}, (2, 64)),
    "if and else": (
        launcher("int t; if (n > 99) t = 128; else { t = 32; } fill<<<1, t>>>(x, n);"),
        {"n": 100},
        (1, 128),
    ),
    "loop": (launcher("int t = 1; while (t < n && t < 512) t *= 2; fill<<<1, t>>>(x, n);"), {"n": 100}, (1, 128)),
    "do loop": (launcher("int t = 1; do { t *= 2; } while (t < n); fill<<<1, t>>>(x, n);"), {"n": 100}, (1, 128)),
    "do loop, once": (launcher("int t = 32; do t *= 2; while (t < n); fill<<<1, t>>>(x, n);"), {"n": 3}, (1, 64)),
    "loop on a dim3": (launcher("dim3 g(n); while (g.x > 30) g.x >>= 1; fill<<<g, 32>>>(x, n);"), {"n": 100}, (25, 32)),
    "outside test": ("bool ok(int);" + launcher("if (ok(n)) fill<<<n, 32>>>(x, n);"), {"n": 3}, (3, 32)),
    "stored query": (
        "int cores = 0; void init() { cudaDeviceProp p; cores = p.multiProcessorCount; }"
        + launcher("fill<<<cores, 32>>>(x, n);"),
        {"n": 3},
        (132, 32),
    ),
    "passed query": (launcher("fill<<<numSMs, 32>>>(x, n);", "float* x, int n, int numSMs"), {"n": 3}, (132, 32)),
    "enum": (launcher("enum { WARPS = 2, BLOCK = WARPS * 32 }; fill<<<n, BLOCK>>>(x, n);"), {"n": 3}, (3, 64)),
    "dim3 fields": (launcher("dim3 g, b{32}; g.x = n / b.x; g.x++; fill<<<g, b>>>(x, n);"), {"n": 100}, (4, 32)),
    "shadowing": (launcher("int t = 64; { int t = 1; t++; } fill<<<1, t>>>(x, n);"), {"n": 1}, (1, 64)),
    "library calls": (launcher("fill<<<std::min<int>(8, (int)std::ceil(n / 32.0)), 32>>>(x, n);"), {"n": 100}, (4, 32)),
    "host helper": (
        "int up(int a, int b) { return (a + b - 1) / b; }" + launcher("fill<<<up(n, 32), 32>>>(x, n);"),
        {"n": 100},
        (4, 32),
    ),
    "expression": (launcher("fill<<<B, 32>>>(x, B * T);", "float* x, int B, int T"), {"B": 3, "T": 5}, (3, 32)),
    "product": (launcher("int all = B * T; fill<<<all, 32>>>(x, all);", "float* x, int B, int T"), {"n": 7}, (7, 32)),
    "open block size": (
        launcher("fill<<<n / threads, threads>>>(x, n);", "float* x, int n, int threads"),
        {"n": 512},
        (2, 256),
    ),
    "caller's geometry": (
        launcher("fill<<<g, t>>>(x, n);", "float* x, int n, dim3 g, int t")
        + "void f(float* x, int m) { run(x, m, m / 64, 64); }",
        {"n": 640},
        (10, 64),
    ),
    "device": (
        launcher("cudaDeviceProp p; cudaGetDeviceProperties(&p, 0); fill<<<p.multiProcessorCount, 32>>>(x, n);"),
        {"n": 1},
        (132, 32),
    ),
    "also stored": (launcher("int count = self->count = n; fill<<<count, 32>>>(x, n);"), {"n": 3}, (3, 32)),
    "occupancy": (
        launcher("int g, b; CHECK_CUDA(cudaOccupancyMaxPotentialBlockSize(&g, &b, fill)); fill<<<1, b>>>(x, n);"),
        {"n": 1},
        (1, 1024),
    ),
    "occupancy under a limit": (
        launcher("int g, b; cudaOccupancyMaxPotentialBlockSize(&g, &b, fill, 0, 200); fill<<<g, b>>>(x, n);"),
        {"n": 1},
        (16 * 132, 128),
    ),
    "blocks on a multiprocessor": (
        launcher("int b; cudaOccupancyMaxActiveBlocksPerMultiprocessor(&b, fill, 64, 40000); fill<<<b, 64>>>(x, n);"),
        {"n": 1},
        (5, 64),
    ),
    "macro": ("#define GO(p, m) fill<<<(m) / 2, 32>>>(p, m)" + launcher("GO(x, n);"), {"n": 8}, (4, 32)),
    "pasted name": (
        f"{FILL}#define BIND(op, W) void op##_op(float* p, int m) {{ op##ll<<<m / W, W>>>(p, m); }}\nBIND(fi, 32)\n",
        {"n": 64},
        (2, 32),
    ),
    "nested macros": (
        "#define GO(k, W) k<<<n / W, W>>>(x, n);\n#define PICK(k) GO(k, 32)\n" + launcher("PICK(fill)"),
        {"n": 64},
        (2, 32),
    ),
    "macro without a semicolon": (
        launcher("CHECK_INPUT(x)\nconst int t = 64; fill<<<n, t>>>(x, n);"),
        {"n": 3},
        (3, 64),
    ),
    "class template": (
        TYPED + "template <class T> struct Op { void operator()(T* x, int n) { fill<T><<<n, 32>>>(x, n); } };",
        {"n": 8},
        (8, 32),
    ),
    "method": (FILL + "struct A { float* x; int n; void run() { fill<<<n, 32>>>(x, n); } };", {"n": 8}, (8, 32)),
    "host math": (launcher("fill<<<(int)log2(n), (int)std::pow(2.0, 5)>>>(x, n);"), {"n": 8}, (3, 32)),
    "short macro names": (
        "#define T 32\n#define N 2\n#define min(a, b) (a)" + launcher("fill<<<min(N, n), T>>>(x, n);"),
        {"n": 8},
        (2, 32),
    ),
    "switch": (
        launcher("switch (t) { case 64: fill<<<n, t>>>(x, n); break; }", "float* x, int n, int t"),
        {"n": 8},
        (8, 64),
    ),
}


@pytest.mark.parametrize(("text", "shape", "expected"), GEOMETRIES.values(), ids=GEOMETRIES)
def test_geometry(text, shape, expected):
    geometry = geometry_of(built(text), shape)
    assert (geometry.grid[0], geometry.block[0]) == expected


@pytest.mark.parametrize(
    "host",
    [
        "int main() { int n = 1 << 10; float* d = NULL; cudaMalloc((void**)&d, n * 4); fill<<<n / 32, 32>>>(d, n); }",
        "#define N 1024\n#define GRID (N / 32)\nint main() { float* d; fill<<<GRID, 32>>>(d, N); }",
        "const int N = 1024, G = N / 32;\nint main() { float* d; fill<<<G, 32>>>(d, N); }",
        "int main(int argc, char** argv) { int n = argc > 1 ? atoi(argv[1]) : 1024; float* d;"
        "fill<<<n / 32, 32>>>(d, n); }",
        "int main(int argc, char** argv) { int n = 1024; if (argc > 1) n = atoi(argv[1]); float* d;"
        "fill<<<n / 32, 32>>>(d, n); }",
        "void run(float* x, int m) { fill<<<m / 32, 32>>>(x, m); } int main() { float* d; run(d, 32 * 32); }",
    ],
)
def test_a_programs_constant_becomes_a_dimension(host):
    build = built(FILL + host)
    assert build.plan.seen == {"n": 1024}
    assert geometry_of(build, {"n": 64}).grid == (2, 1, 1)


def test_a_constant_that_the_kernel_reads_stays_fixed():
    text = "#define N 64\n__global__ void k(float* x, int n) { x[N - 1] = n; }\nvoid f(float* x) { k<<<1, 1>>>(x, N); }"
    assert bind(built(text), {}).arguments[1] == Value(element=Element.I32, value=64)


def test_the_grid_is_the_only_size():
    text = "__global__ void k(float* x) { x[blockIdx.x * 32 + threadIdx.x] = 1; }\n"
    assert bind(built(text + "void f(float* x, int rows) { k<<<rows, 32>>>(x); }"), {"rows": 5}).buffers[0].count == 160


def test_a_constant_that_sets_the_grid_and_an_allocation_is_a_dimension():
    text = "__global__ void k(float* x) { x[blockIdx.x * 32 + threadIdx.x] = 1; }\n"
    build = built(text + "int main() { int n = 1 << 24; float* x; cudaMalloc(&x, n * 4); k<<<n / 32, 32>>>(x); }")
    assert (build.plan.seen, bind(build, {"n": 64}).buffers[0].count) == ({"n": 2**24}, 64)


def test_a_pytorch_wrapper():
    build = built("""#include <torch/extension.h>
        template <typename T> __global__ void k(const T* x, T* y, int rows, int cols) {
            for (int c = threadIdx.x; c < cols; c += blockDim.x) atomicAdd(y + blockIdx.x, x[blockIdx.x * cols + c]);
        }
        torch::Tensor f(torch::Tensor x) {
            TORCH_CHECK(x.is_cuda() && x.size(1) % 4 == 0, "bad input");
            const auto r = x.size(0);
            auto y = torch::zeros({r}, x.options());
            AT_DISPATCH_FLOATING_TYPES(x.scalar_type(), "f", ([&] {
                k<<<x.size(0), 64, 0, at::cuda::getCurrentCUDAStream()>>>(
                    x.data_ptr<scalar_t>(), y.data_ptr<scalar_t>(), r, x.size(1));
            }));
            return y;
        }""")
    launch = bind(build, {"rows": 3, "cols": 8})
    assert (build.instance, build.plan.assumptions) == ("k<float>", ("cols % 4 == 0",))
    assert ([each.count for each in launch.buffers], launch.memsets) == (
        [24, 3],
        (Memset(buffer="y", value=0, size=12),),
    )


@pytest.mark.parametrize(
    ("host", "instances"),
    [
        ("void f(double* x, int n) { fill<<<1, 1>>>(x, n); }", ["fill<double>"]),
        ("void f(void* x, int n) { fill<<<1, 1>>>((short*)x, n); }", ["fill<short>"]),
        ("void f(int* x, int n) { const int S = 2 * 4; using U = int; fill<U, S><<<1, 1>>>(x, n); }", ["fill<int, 8>"]),
        (
            "template <class V, int S> void f(V* x, int n) { fill<V, S><<<1, 1>>>(x, n); }\n"
            "void g(int* x, int n) { f<int, 2>(x, n); f<int, 2>(x, n); }\ntemplate void f<float, 3>(float*, int);",
            ["fill<int, 2>", "fill<float, 3>"],
        ),
    ],
)
def test_instances(host, instances):
    assert [build.instance for build in prepared(TYPED + host).builds] == instances


@pytest.mark.parametrize(
    "body",
    [
        "assert(n % 4 == 0); fill<<<1, 1>>>(x, n);",
        'if (!x || n % 4 != 0) { puts("no"); return; } fill<<<1, 1>>>(x, n);',
        "if (n & 3) other(); else fill<<<1, 1>>>(x, n);",
        "dim3 b(4); assert(n % b.x == 0); fill<<<1, b>>>(x, n);",
    ],
)
def test_host_checks_narrow_the_shapes(body):
    build = built(launcher(body))
    assert bind(build, {"n": 8}).buffers[0].count == 8
    with pytest.raises(InputError, match="runs only where"):
        bind(build, {"n": 6})


def test_scalars_vary_only_where_callers_choose_them():
    build = built("""__global__ void k(float* x, float a, float eps, float scale, bool on, int n) {
            if (on) x[n - 1] = a + eps + scale;
        }
        void f(float* x, float a, bool on, int n) { k<<<1, 1>>>(x, a, 0.25f, 1.0f / sqrtf(n), on, n); }""")
    assert [scalar.name for scalar in build.plan.scalars] == ["a", "on"]
    assert [each.value for each in bind(build, {"n": 4}, {"a": -2, "on": 0}).arguments[1:]] == [-2, 0.25, 0.5, 0, 4]


def test_aliases_nulls_and_memsets():
    launch = bind(
        built("""__global__ void k(const float* in, float* out, const float* bias, float* a, float* b, int n) {
                out[n - 1] = in[n - 1] + (bias ? bias[0] : 0) + a[0] + b[0];
            }
            void f(float* x, float* a, float* b, int n) {
                cudaMemsetAsync(a, 0xff, n * sizeof(*a));
                cudaMemset(b, 0, 4);
                produce<<<1, 1>>>(b);
                k<<<1, 1>>>(x, x, nullptr, a, b, n);
            }"""),
        {"n": 3},
    )
    assert [each.buffer for each in launch.arguments[:3]] == ["in", "in", None]
    assert [(each.name, each.count) for each in launch.buffers] == [("in", 3), ("a", 3), ("b", 1)]
    assert launch.memsets == (Memset(buffer="a", value=255, size=12),)


@pytest.mark.parametrize("made", ["P p = {2, x, n};", "P p; p.tag = 2; p.data = x; p.n = n;"])
def test_a_struct_argument(made):
    build = built(f"""typedef struct {{ char tag; float* data; int n; }} P;
        __global__ void k(P p) {{ if (blockIdx.x < p.n) p.data[blockIdx.x] = p.tag; }}
        void f(float* x, int n) {{ {made} k<<<n, 1>>>(p); }}""")
    launch = bind(build, {"n": 5})
    fields = (
        (0, Value(element=Element.I8, value=2)),
        (8, Pointer(buffer="p.data")),
        (16, Value(element=Element.I32, value=5)),
    )
    assert (launch.arguments, launch.buffers[0].count) == ((Struct(size=24, fields=fields),), 5)


def test_constant_symbols():
    build = built("""__constant__ float taps[3][2]; __constant__ int width; __constant__ int table[] = {1};
        __global__ void k(float* x) { x[blockIdx.x] = taps[2][1] * width * table[0]; }
        void f(float* x, int n) { cudaMemcpyToSymbol(width, &n, sizeof(int)); k<<<n, 1>>>(x); }""")
    symbols = [(each.symbol, each.count, each.values) for each in bind(build, {"n": 9}).buffers[1:]]
    assert symbols == [("taps", 6, None), ("width", 1, (9, 10))]


def test_a_launch_in_another_file(tmp_path):
    (tmp_path / "kernel.cuh").write_text(FILL)
    (tmp_path / "own.cu").write_text(launcher("fill<<<1, 1>>>(x, n);"))
    (tmp_path / "run.cu").write_text("""#include "kernel.cuh"
        #define BLOCK 64
        extern "C" int up(int a) { return (a + BLOCK - 1) / BLOCK; }
        void run(float* x, int n) { fill<<<up(n), BLOCK>>>(x, n); }""")
    (build,) = prepared(FILL, tmp_path, "kernel.cuh").builds
    assert geometry_of(build, {"n": 65}).grid == (2, 1, 1)
    assert build.plan.fixed_geometry is None


def test_allocations_give_extents_that_no_trace_can():
    build = built("""__global__ void k(const float* at, float* x, int n) { x[abs((int)at[threadIdx.x]) % n] = 1; }
        int main() { int n = 64; float *a, *x; cudaMalloc(&a, 128);
            cudaMalloc(&x, n * sizeof(float)); k<<<1, 32>>>(a, x, n); }""")
    assert [each.count for each in bind(build, {}).buffers] == [32, 64]
    assert "only at its program's size" in build.plan.notes[0]


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ({"n": 2**31}, "fits"),
        ({"n": 1025}, "blockDim.x must be from 1 to 1024"),
        ({"m": 1}, "dimensions, which are: n"),
    ],
)
def test_shapes_that_cannot_run_are_refused(shape, message):
    with pytest.raises(InputError, match=message):
        bind(built(launcher("fill<<<1, n>>>(x, n);")), shape)


def test_the_fingerprint_covers_what_is_run_and_nothing_else():
    text = launcher("fill<<<1, 32>>>(x, n);")
    same = "__global__ void other() {}\n// Note.\n" + text.replace("{ fill", "{ int unused = 0; /* go */ fill")
    changed = [text.replace("32", "64"), text.replace("= 1;", "= 2;"), "// kopt: assume n > 1" + text]
    assert built(same).fingerprint == built(text).fingerprint
    assert len({built(each).fingerprint for each in (text, *changed)}) == 4


def test_a_check_inside_a_macro_is_an_assumption():
    check = '#define NEED(ok) if (!(ok)) { throw std::runtime_error("size"); }\n'
    build = built(check + launcher("NEED(n % 32 == 0) fill<<<n / 32, 32>>>(x, n);"))
    with pytest.raises(InputError, match="n % 32"):
        bind(build, {"n": 33})


def test_a_thrust_pointer_is_a_buffer():
    """A stand-in for Thrust's header, which takes seconds to compile."""
    text = """
namespace thrust { template <class T> struct device_ptr { T* at; __device__ T* get() const { return at; } }; }
__global__ void twice(thrust::device_ptr<float> x, int n) { if (threadIdx.x < n) x.get()[threadIdx.x] *= 2; }
void run(thrust::device_ptr<float> x, int n) { twice<<<1, n>>>(x, n); }"""
    assert [(each.name, each.extent) for each in built(text).plan.buffers] == [("x", "n")]
