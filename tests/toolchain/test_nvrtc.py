import pytest

from kopt_daemon.core.build import Program
from kopt_daemon.core.errors import InputError
from kopt_daemon.toolchain.nvrtc import compile_program


def test_one_compile_gives_names_resources_and_lines():
    text = """\
#line 7 "/src/a.cu"
__constant__ float table[4];
__global__ void first(float* x) { *x = 1; }
template <int N> __global__ void k(float* x) { __shared__ float s[N]; s[threadIdx.x] = table[1]; __syncthreads(); *x = s[1]; }
"""  # noqa: E501
    binary = compile_program(Program(text=text, names=("k<64>", "&table")), "sm_90")
    assert binary.symbols == {"k<64>": "_Z1kILi64EEvPf", "&table": "table"}
    assert binary.image.startswith(b"\x7fELF")
    assert (binary.resources.shared_bytes, binary.resources.registers > 0) == (256, True)
    assert '"/src/a.cu"' in binary.ptx


def test_precompiled_headers_do_not_carry_one_kernel_into_the_next():
    for value in (1234, 5678):
        text = (
            '#include <cstdint>\n#line 1 "a.cu"\n#include <limits>\n#include <array>\n#line 2 "a.cu"\n'
            f"__global__ void k(int64_t* x) {{ *x = std::numeric_limits<uint8_t>::max() + {value}; }}"
        )
        assert str(value + 255) in compile_program(Program(text=text, names=("k",)), "sm_90").ptx


@pytest.mark.parametrize(
    ("statement", "wanted"),
    [
        ("cudaGridDependencySynchronize(); cudaTriggerProgrammaticLaunchCompletion()", "griddepcontrol.wait"),
        ("*x = std::numeric_limits<short>::min() + std::numeric_limits<unsigned char>::max()", "-32513"),
        ("*(float*)x = -std::numeric_limits<float>::infinity()", "-8388608"),
        ("register int v = 77; *x = v", "77"),
    ],
)
def test_common_library_calls_need_no_nvcc(statement, wanted):
    program = Program(text=f"#include <limits>\n__global__ void k(int* x) {{ {statement}; }}", names=("k",))
    assert wanted in compile_program(program, "sm_90", may_use_nvcc=False).ptx


def test_textures_compile():
    text = "__global__ void k(cudaTextureObject_t t, float* x) { *x = tex2D<float>(t, 0, 0); }"
    assert "tex.2d" in compile_program(Program(text=text, names=("k",)), "sm_90").ptx


def test_an_assembler_error_is_reported():
    text = "__global__ void k(float* x) { __shared__ float s[1 << 20]; s[threadIdx.x] = 1; *x = s[int(*x)]; }"
    assert "too much shared data" in compile_program(Program(text=text, names=("k",)), "sm_90").message


def test_an_unknown_architecture_lists_the_known_ones():
    with pytest.raises(InputError, match="sm_90"):
        compile_program(Program(text="", names=()), "sm_35")


def test_a_launch_from_device_code_is_named_as_the_cause():
    text = "__global__ void k(float* x) { child<<<1, 1>>>(x); }"
    assert "from device code" in compile_program(Program(text=text, names=("k",)), "sm_90").message


def test_a_line_that_a_warning_quotes_is_not_taken_for_the_error():
    text = '__global__ void k(int* x) { printf("error: %d"); }\n__global__ void j() { missing(); }'
    assert "missing" in compile_program(Program(text=text, names=("k",)), "sm_90").message


@pytest.mark.parametrize(
    ("typed", "asks_nvcc"),
    [
        ("*x = 1 * ;", False),
        ("*x =", False),
        ("x[] = 1;", False),
        ("*x = threadIdx.;", False),
        ("*x = ({ 1; });", True),
    ],
)
def test_a_half_typed_statement_is_not_compiled_again_with_nvcc(monkeypatch, typed, asks_nvcc):
    asked = []
    monkeypatch.setattr("kopt_daemon.toolchain.nvrtc.compile_with_nvcc", lambda *given: asked.append(given))
    failure = compile_program(Program(text=f"__global__ void k(int* x) {{\n\t{typed}\n}}", names=("k",)), "sm_90")
    assert "expected" in failure.message and bool(asked) == asks_nvcc


TYPED = """#include <algorithm>
struct Pair { float a, b; };
__device__ float twice(float v) { return 2 * v; }
__global__ void k(const float* x, float* y, Pair p, float4 q, void* raw, int n) {
    %s
}"""


@pytest.mark.parametrize(
    ("typed", "asks_nvcc"),
    [
        *(
            (each, False)
            for each in ("int* i = 1.5f;", "*y = x;", "x[0] = 1;", "*y = n[0];", "*y = x[*y];", "*y = *n;")
        ),
        *((each, False) for each in ("*y = p.c;", "*y = q.v;", "*y = n.x;", "*y = q;", "int i, i;")),
        *((each, False) for each in ("*y = twice(x);", "*y = twice();", "*y = x * 2;", "*y = n ? x : 1.0f;")),
        *((each, True) for each in ("raw = raw + n;", "y = std::min(1, 2);", "*y = sqrtf(x);", "y = 'a';")),
    ],
)
def test_nor_is_a_type_error_in_which_no_library_or_extension_has_a_part(monkeypatch, typed, asks_nvcc):
    asked = []
    monkeypatch.setattr("kopt_daemon.toolchain.nvrtc.compile_with_nvcc", lambda *given: asked.append(given))
    failure = compile_program(Program(text=TYPED % typed, names=("k",)), "sm_90")
    assert (failure.line, bool(asked)) == (5, asks_nvcc), failure.message


def test_a_plain_mistake_is_not_compiled_again_with_nvcc_whatever_its_file_is_called(monkeypatch):
    monkeypatch.setattr("kopt_daemon.toolchain.nvrtc.compile_with_nvcc", lambda *_: pytest.fail("nvcc was run"))
    text = '#line 1 "precompiled.cu"\n__global__ void k() { missing(); }'
    assert "missing" in compile_program(Program(text=text, names=("k",)), "sm_90").message
