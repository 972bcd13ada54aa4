"""Annotated plans, the reasons for having no plan, and candidates."""

import pytest

from kopt_daemon.core.device import CPU
from kopt_daemon.core.source import Source
from kopt_daemon.source.annotations.parser import read_annotations
from kopt_daemon.source.declarations.kernels import find_kernels
from kopt_daemon.targets.cuda.candidate import prepare_candidate
from kopt_daemon.workload.binding import bind, geometry_of
from kopt_daemon.workload.other_launches import only_block
from kopt_daemon.workload.routes import routes_to
from tests.workload.planned import FILL, built, prepared

LAUNCHED = FILL + "void run(float* x, int n, int spare) { fill<<<(n + 31) / 32, 32>>>(x, n); }"


def test_annotations_alone_make_a_plan():
    build = built("""constexpr int kWidth = 4;
        // kopt: instance k<double>
        // kopt: shapes n=8,rows=3,_weight=0.5
        // kopt: launch <<<dim3(n, 2), kWidth * 8, sizeof(T)>>>
        // kopt: arg ids[n] = randint(0, rows); table[rows, kWidth]; out[gridDim.x] = 2
        // kopt: arg bias = null; gain = 0.5; k2 = n * 2
        // kopt: assume n % kWidth == 0; aligned(out, 16)
        template <class T> __global__ void k(const int* ids, const T* table, T* out, T* bias, T gain, int n, int k2) {
            out[blockIdx.x] *= table[ids[blockIdx.x] * kWidth] * gain;
        }""")
    launch = bind(build, build.plan.shapes[0].shape)
    assert (build.plan.origin, build.plan.assumptions) == ("annotation", ("n % 4 == 0",))
    assert str(launch.geometry) == "<<<(8, 2, 1), (32, 1, 1), 8>>>"
    described = [(each.axes, each.values, each.alignment) for each in launch.buffers]
    assert described == [((8,), (0, 3), 4), ((3, 4), None, 8), ((8,), (2, 2), 16)]
    assert [each.value for each in launch.arguments[4:]] == [0.5, 8, 16]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("arg y[n]", "`y` is not a parameter"),
        ("arg x[nn]", "Did you mean `n`?"),
        ("arg n[4]", "not a pointer"),
        ("assume aligned(n, 4)", "not one of the kernel's pointers"),
        ("shapes m=4", "`m`"),
        ("shapes n=4,extra=2", "Nothing depends on `extra`"),
        ("shapes n=3000000000", "fits"),
        ("launch <<<blocks, 32>>>", "blocks"),
        ("instance fill<float>", "not a template"),
        ("instance other<float>", "not an instance of `fill`"),
        ("tune", "nothing after it"),
    ],
)
def test_a_wrong_annotation_is_an_error_on_its_line(line, message):
    result = prepared(f"\n// kopt: {line}{LAUNCHED}")
    assert [(each.code, each.line) for each in result.findings] == [("annotation", 2)]
    assert message in result.reason
    assert not result.builds and result.resources.registers


UNPLANNED = {
    "no site": (FILL, "found no `fill<<<"),
    "address": (FILL + "void f(void** a) { cudaLaunchKernel((void*)fill, 1, 1, a); }", "cannot run the launch at"),
    "open grid": (FILL + "void f(float* x, int n, dim3 g) { fill<<<g, 32>>>(x, n); }", "depends on `g`"),
    "unknown helper": (FILL + "void f(float* x, int n) { fill<<<pick(n), 32>>>(x, n); }", "pick"),
    "no instance": ("template <class T> __global__ void k(T* x) { x[threadIdx.x] = 1; }", "found no"),
    "open type": (
        "template <class T> __global__ void k(T* x) { *x = 1; }\nvoid f(Box b) { k<<<1, 1>>>(b.get()); }",
        "`T`",
    ),
    "open argument": (
        "template <int R> __global__ void k(int* x) { *x = R; }\n"
        "template <int R> void f(int* x) { k<R><<<1, 1>>>(x); }",
        "argument `R`",
    ),
    "extent": (
        "__global__ void k(float* at, float* x, int n) { x[(int)at[n - 1]] = 1; }\n"
        "void f(float* a, float* x, int n) { k<<<1, 1>>>(a, x, n); }",
        "extent of `at`, `x`",
    ),
    "constant": (
        "__constant__ int step;\n__global__ void k(int* x) { *x = step; }\nvoid f(int* x) { k<<<1, 1>>>(x); }",
        "`step`",
    ),
}


@pytest.mark.parametrize(("text", "reason"), UNPLANNED.values(), ids=UNPLANNED)
def test_the_reason_is_specific_and_the_quick_fix_gives_a_plan(text, reason):
    result = prepared(text)
    assert reason in result.reason
    assert result.failure is None and result.resources.registers
    (edit,) = result.findings[0].quick_fix.edits
    assert built(text[: edit.span.start] + edit.text + text[edit.span.end :]).plan.origin == "annotation"


@pytest.mark.parametrize(
    ("type", "reason"), [("float**", "`p` (float**)"), ("cudaTextureObject_t", "`p` is a texture")]
)
def test_a_type_that_kopt_cannot_fill_is_named(type, reason):
    assert reason in prepared(f"__global__ void k({type} p) {{}}\nvoid f({type} p) {{ k<<<1, 1>>>(p); }}").reason


def test_an_instance_that_does_not_exist_is_the_annotations_fault():
    result = prepared("// kopt: instance k<1, 2>\n" + TYPED)
    assert [(each.code, each.line) for each in result.findings] == [("annotation", 1)]


def test_an_instance_that_kopt_cannot_name_is_not_a_compile_error():
    result = prepared(TYPED.replace("k<float>", "k<FromMissingHeader>"))
    assert result.failure is None and "// kopt: instance k<" in result.reason


def test_a_compile_error_stands_on_its_line():
    result = prepared(LAUNCHED.replace("x[i]", "y[i]"))
    assert [(each.code, each.line) for each in result.findings] == [("compile-error", 3)]


def test_a_candidate_changes_the_geometry_and_keeps_the_plan():
    original = prepared(LAUNCHED)
    (build,) = prepare_candidate(original, LAUNCHED.replace("(n + 31) / 32, 32", "4, 64")).builds
    assert build.plan == original.builds[0].plan
    assert geometry_of(build, {"n": 999}) == bind(build, {"n": 999}).geometry
    assert str(geometry_of(build, {"n": 999})) == "<<<(4, 1, 1), (64, 1, 1), 0>>>"


UNSEEN = "#define BLOCK 32\n// kopt: launch <<<n, BLOCK>>>" + FILL.replace("= 1", "= BLOCK")
TYPED = "template <class T> __global__ void k(T* x) { *x = 1; }\nvoid run(void* x) { k<float><<<1, 1>>>((float*)x); }"


@pytest.mark.parametrize(
    ("text", "old", "new", "reason"),
    [
        (LAUNCHED, "x[i]", "y[i]", "does not compile"),
        (LAUNCHED, "(n + 31) / 32", "spare", "`spare`"),
        (UNSEEN, "BLOCK 32", "BLOCK 64", "which is fixed"),
        ("// kopt: instance k<float>\n" + TYPED, "k<float><<<", "k<int><<<", "an annotation fixes"),
        (TYPED, "k<float>", "k<int>", "type"),
    ],
)
def test_a_candidate_never_sets_its_own_test(text, old, new, reason):
    outcome = prepare_candidate(prepared(text), text.replace(old, new))
    assert outcome.verdict == "invalid"
    assert reason in outcome.reason


@pytest.mark.parametrize(("block", "wanted"), [("128", (128, 1, 1)), ("32 << (turn % 3)", None)])
def test_launches_that_are_left_out_keep_a_block_that_is_constant(block, wanted):
    loop = f"void run(float* x, int n) {{ for (int turn = 0; turn < 99; ++turn) fill<<<9, {block}>>>(x, n); }}"
    source = Source(path="/nowhere/kernel.cu", text=FILL + loop)
    (kernel,) = find_kernels(source)
    annotations = read_annotations(source, kernel)
    assert only_block(routes_to(source, kernel, annotations, CPU), annotations, CPU) == wanted
