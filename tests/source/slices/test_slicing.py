import pytest

from kopt_daemon.core.build import Binary
from kopt_daemon.core.source import Project, Source
from kopt_daemon.source.declarations.kernels import select_kernels
from kopt_daemon.source.slices.slicing import code_fingerprint, dependency_stamp, kernel_key, slice_program
from kopt_daemon.source.text.files import read_source
from kopt_daemon.toolchain.nvrtc import compile_program


def kernel_using(expression):
    return f"\n__global__ void k(float* x) {{ *x = {expression}; }}\n"


@pytest.fixture
def sliced(tmp_path):
    """The slice of the kernel `k` in the first of some files."""

    def program(files, appendix="", flags=()):
        files = {"a.cu": files} if isinstance(files, str) else files
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        source, project = read_source(tmp_path / next(iter(files))), Project(root=str(tmp_path), flags=flags)
        kernel = select_kernels(source, "k", project=project)[0]
        return slice_program(source, kernel, project, [kernel.qualified_name], appendix)

    return program


COMPILES = {
    "host code": "#include <vector>\n#include <GL/gl.h>\nusing namespace std::chrono;\nstd::vector<int> x;"
    "int main() { glBegin(); }" + kernel_using("1"),
    "torch": "#include <torch/extension.h>\nusing namespace torch::indexing;\n"
    "__global__ void k(at::Half* x, float* y) { CUDA_KERNEL_LOOP(i, 4) { gpuAtomicAdd(y, x[i]); } }\n"
    'PYBIND11_MODULE(NAME, m) { m.def("f", &f); }',
    "a class that is named like a function": "namespace lib { int mix(int); template <class T> struct hash { "
    "std::string name; }; template <> struct hash<int> { int seed = mix(1); }; }\n"
    "__device__ int hash(int v) { return v; }" + kernel_using("hash(1)"),
    "specializations through a macro's other name": "template <int N> struct S { static __device__ int get(); };\n"
    "#define ONE(N) template <> struct S<N> { static __device__ int get() { return N; } };\n"
    "#define BOTH_1(M) M(1) M(2)\n#define BOTH BOTH_1\nBOTH(ONE);" + kernel_using("S<2>::get()"),
    "a qualified definition": "namespace a { __global__ void k(float*); }\n__global__ void a::k(float* x) { *x = 1; }",
    "a folder named cuda": {
        "a.cu": '#include "cuda/one.cuh"' + kernel_using("two()"),
        "cuda/one.cuh": '#include "cuda/two.h"',
        "cuda/two.h": "__device__ int two() { return 2; }",
    },
    "host members": "struct S { float v; S() : v(rand()) {} __device__ S(int) {} void print() { std::cout << v; }\n"
    "private: void save(); public: __device__ float get() const; };\nvoid S::save() { fopen(); }\n"
    "__device__ float S::get() const { return v; }" + kernel_using("S(1).get()"),
    "operators": "__device__ float2 operator+(float2 a, float2 b) { return a; }\n"
    "std::ostream& operator<<(std::ostream& o, float2 v);" + kernel_using("(make_float2(1, 2) + make_float2(1, 2)).x"),
    "declarations": "typedef struct { int a; } A;\nenum { ONE = 1 << 0, TWO };\nusing B = A;\n"
    "typedef float (*F)(int);\nconst int p = 1, q = 2;\n__constant__ float t[2] = {1, 2};"
    + kernel_using("B{TWO}.a + q + t[1] + sizeof(F)"),
    "namespaces": "namespace a { namespace b { __device__ int f() { return 1; } } int host(); }\n"
    "using namespace a; namespace c = a::b; namespace {" + kernel_using("b::f() + c::f()") + "}",
    "pasted names": "#define CALL(n) get_##n()\n__device__ int get_a() { return 1; }" + kernel_using("CALL(a)"),
    "a pasted test around a namespace": "#define GET(n) GET_##n()\n#define GET_CXX() __cplusplus\n"
    "#if GET(CXX) > 1\nnamespace old {}\n#else\nnamespace old {}\n#endif\nusing namespace old;" + kernel_using("1"),
    "macro-made types": "template <class T> struct S;\n#define MAKE(t) template <> struct S<t> { t v; }\n"
    "MAKE(int);\nMAKE(float);" + kernel_using("S<float>{}.v"),
    "macro-made kernel and launcher": "#define OP(n) __global__ void n(int* x) { *x >>= 1; *x = *x >> 1; } \\\n"
    "  void run_##n() { n<<<1, 1>>>(0); }\nOP(k)",
    "other architectures": "#define NEW 800\n#if __CUDA_ARCH__ >= NEW\n__device__ int f() { return 1; }\n#else\n"
    "__device__ int g() { return 2; }\n__device__ int f() { return g(); }\n#endif" + kernel_using("f()"),
    "overloaded kernel": kernel_using("1") + "__global__ void k(int* x) {}",
    "what nvcc supplies unasked": kernel_using(
        "uint(1) + uint8_t(INT_MAX > 0) + INFINITY + M_PI + sqrt(2) + pow(*x, 2)"
    ),
    "standard library": "#include <cfloat>\n#include <type_traits>\nusing namespace std;"
    + kernel_using("std::max(FLT_MAX, std::exp(1.f)) + is_same_v<int, std::int32_t> + min(1, 2); assert(*x)"),
    "layout": {
        "src/a.cu": '#include "lib/a.h"\n#include <b.h>\n#include "lib/a.h"' + kernel_using("A + f()"),
        "include/b.h": "#ifndef B\n#define B\n__device__ int f() { return 1; }\nvoid g() { exit(1); }\n#endif",
        "lib/a.h": "#pragma once\nconstexpr int A = 1;",
    },
    "include in a body": {"a.cu": '__global__ void k(float* x) {\n#include "body.inc"\n}', "body.inc": "*x = 1;"},
    "header that relies on its includer": {
        "k.cuh": kernel_using("byte(SCALE)"),
        "main.cu": '#define SCALE 2\ntypedef unsigned char byte;\n#include "k.cuh"\nint main() {}',
    },
}


@pytest.mark.parametrize("files", COMPILES.values(), ids=COMPILES)
def test_the_slice_compiles(sliced, files):
    result = compile_program(sliced(files), "sm_75")
    assert isinstance(result, Binary), result.log


def test_the_appendix_can_use_host_helpers_and_flags(sliced):
    text = "template <class T> T up(T a) { return a + STEP; }\nint base = 2;\nint x() { exit(1); }" + kernel_using("1")
    program = sliced(text, "__global__ void plan(int* x) { *x = up(base); }", ("-DSTEP=3", "-DUNUSED"))
    assert isinstance(compile_program(program, "sm_90"), Binary)
    assert "UNUSED" not in program.text


def test_only_needed_includes_remain(sliced):
    text = sliced("#include <cuda_fp16.h>\n#include <cub/cub.cuh>\n#include <cfloat>" + kernel_using("FLT_MIN")).text
    assert [line for line in text.split("\n") if "#include" in line] == ["#include <cfloat>"]


def test_an_error_names_its_own_file_and_line_and_the_missing_header(sliced, tmp_path):
    files = {
        "a.cu": '#include "é h.h"' + kernel_using("f()"),
        "é h.h": '#include "gone.h"\n\n__device__ int f() {\nreturn Z; }',
    }
    failure = compile_program(sliced(files), "sm_90")
    assert (failure.file, failure.line) == (str(tmp_path / "é h.h"), 4)
    assert "gone.h" in failure.message


def test_a_changed_or_new_header_changes_the_stamp(tmp_path):
    source = Source(path=str(tmp_path / "a.cu"), text='#include "a.h"')
    stamps = {dependency_stamp(source, Project())}
    for text in ("#define A 1", "#define A 22"):
        (tmp_path / "a.h").write_text(text)
        stamps.add(dependency_stamp(source, Project()))
    assert len(stamps) == 3


def test_a_fingerprint_sees_where_a_directive_ends():
    assert code_fingerprint("#define A 1\n+x") != code_fingerprint("#define A 1 +x\n")


KEYED = """\
#define A 1
#define B 2
// kopt: shapes n=4
__global__ void k(int* x, int n) { *x = A; }
__global__ void j(int* x) { *x = B; }
void run(int* p) { int blocks = 3; k<<<blocks, 32>>>(p, 4); j<<<1, 64>>>(p); }
"""


@pytest.mark.parametrize(
    ("old", "new", "changes_key", "changes_code"),
    [
        ("A 1", "A 5", True, True),
        ("*x = A", "*x += A", True, True),
        ("n=4", "n=8", True, False),
        ("32>>>", "128>>>", True, False),
        ("blocks = 3", "blocks = 9", True, False),
        ("B 2", "B 5", False, False),
        ("*x = B", "*x += B", False, False),
        ("64>>>", "128>>>", False, False),
        ("*x = A", "\r\n  * x /* set */ = A", False, False),
    ],
)
def test_keys_follow_only_what_the_kernel_depends_on(old, new, changes_key, changes_code):
    def keys(text):
        source = Source(path="/no/such/a.cu", text=text)
        (kernel,) = select_kernels(source, "k")
        return kernel_key(source, kernel), code_fingerprint(slice_program(source, kernel, Project(), ["k"]).text)

    before, after = keys(KEYED), keys(KEYED.replace(old, new))
    assert (before[0] != after[0], before[1] != after[1]) == (changes_key, changes_code)


def test_an_installed_macro_library_writes_declarations(sliced, tmp_path_factory, monkeypatch):
    installed = tmp_path_factory.mktemp("include")
    (installed / "boost/preprocessor").mkdir(parents=True)
    (installed / "boost/preprocessor/twice.hpp").write_text("#define TWICE(M) M(0) M(1)\n")
    monkeypatch.setenv("CPLUS_INCLUDE_PATH", str(installed))
    text = "#include <boost/preprocessor/twice.hpp>\n#define GET(N) __device__ int get##N() { return N; }\nTWICE(GET)"
    assert ".entry" in compile_program(sliced(text + kernel_using("get1()")), "sm_90").ptx
