"""What the text alone must show before launches are fused, or a statement between them goes."""

import re
from contextlib import nullcontext

import pytest

from kopt_daemon.core.source import FileChange
from kopt_daemon.program.fusion.finishing import finished, with_names_apart
from kopt_daemon.program.fusion.plain import overwrites_memset, plain_fusion
from kopt_daemon.program.fusion.stand_in import StandIn, UnfusableError
from tests.program.fusion.made import PAIRS, PLUS_ONE, SYNC, TWICE, rows_of, stand_in_of

TOP, FREE = "#include <cstdio>", "cudaFree(middle);"
CHECK = (TOP, f"{TOP}\n#define CHECK(call) if ((call) != cudaSuccess) exit(1)")
TIMED_CHECK = (TOP, f"{TOP}\n#define CHECK(call) (call, last = clock())")
AS_PARAMETERS = (
    ("int main(int argc, char** argv) {", "void run(int argc, char** argv, float* in, float* middle, float* out) {"),
    (", *in, *middle, *out;", ";"),
    (FREE, "} int main() { float *a, *b, *c; cudaMalloc(&a, 4); cudaMalloc(&b, 4); c = a; run(0, 0, a, b, c);"),
)
STORE, SECOND = "if (i < n) y[i] = 2.0f * x[i];", "y[at] = x[at] + 1.0f;"


@pytest.mark.parametrize(
    ("statements", "edits", "joined"),
    [
        ((TWICE, "cudaGetLastError();", PLUS_ONE), (), True),
        ((TWICE, SYNC, PLUS_ONE, SYNC), (), True),
        ((TWICE, f"CHECK({SYNC[:-1]});", PLUS_ONE, f"CHECK({SYNC[:-1]});"), [CHECK], True),
        ((TWICE, SYNC, PLUS_ONE, "cudaMemcpy(host, out, 4, cudaMemcpyDeviceToHost);"), (), True),
        ((TWICE, SYNC, "auto now = std::chrono::steady_clock::now();", PLUS_ONE, SYNC), (), False),
        ((TWICE, "cudaEventRecord(nullptr);", PLUS_ONE), (), False),
        ((TWICE, f"CHECK({SYNC[:-1]});", PLUS_ONE, f"CHECK({SYNC[:-1]});"), [TIMED_CHECK], False),
        ((TWICE, f"CHECK({SYNC[:-1]});", PLUS_ONE, SYNC), [CHECK], False),
        ((TWICE, SYNC, PLUS_ONE), (), False),
        ((TWICE, SYNC, PLUS_ONE, SYNC), [(FREE, "cudaStreamCreate(nullptr);")], False),
        ((TWICE, SYNC, PLUS_ONE, SYNC), [("cudaMalloc(&in", "cudaMallocManaged(&in")], False),
        ((TWICE, "#ifdef PROFILE", "tick();", "#endif", PLUS_ONE), (), False),
        ((TWICE, PLUS_ONE.replace("256", "256, 0, other")), (), False),
        ((TWICE, PLUS_ONE.replace("n)", "n--)")), (), False),
        ((f"if (turn) {TWICE}", PLUS_ONE), (), False),
    ],
)
def test_launches_are_neighbours_only_if_nothing_can_tell_them_apart(tmp_path, statements, edits, joined):
    assert [len(row.work) for row in rows_of(tmp_path, *statements, edits=edits)] == [2] * joined


@pytest.mark.parametrize(
    "edits",
    [
        [(FREE, "cudaMemcpy(host, middle, bytes, cudaMemcpyDeviceToHost);")],
        [(FREE, "pairs<<<1, 1>>>(middle, out, 1);")],
        [(FREE, "float* other = middle;")],
        [(FREE, "inspect(&middle);")],
        [(FREE, "\n#ifdef DUMP\ndump(middle);\n#endif")],
        [(TOP, f"{TOP}\n#define DUMP dump(middle)")],
        [("cudaMalloc(&middle, bytes);", "middle = in;")],
        [("cudaMalloc(&middle", "cudaMallocManaged(&middle")],
        [(SECOND, f"{SECOND} kept = &x[at];")],
        [(TOP, f"{TOP}\nfloat* middle;"), ("*in, *middle, *out;", "*in, *out; { float* middle; }")],
        AS_PARAMETERS,
    ],
)
def test_an_intermediate_that_anything_else_may_see_is_still_written(tmp_path, edits):
    assert stand_in_of(tmp_path).sequence.scratch == (1,)
    stand_in = stand_in_of(tmp_path, edits=edits)
    assert stand_in.sequence.scratch == () and "_value" not in (plain_fusion(stand_in) or "")


@pytest.mark.parametrize(
    ("edits", "is_plain"),
    [
        (AS_PARAMETERS, True),
        ([(STORE, "if (i < n) y[i] = x[n - 1 - i];")], True),
        ([(STORE, "if (i < n) y[i] = x[n - 1 - i];"), *AS_PARAMETERS], False),
        ([(SECOND, "y[at] = x[n - 1 - at];")], False),
        ([(SECOND, "y[at] = x[at / 2];")], False),
        ([(SECOND, "y[at] = *(x + at + 1);")], False),
        ([(SECOND, f"at ^= 1; {SECOND}")], False),
        ([(SECOND, "atomicAdd(&y[at], x[at]);")], False),
        ([(STORE, "if (i < n - 1) y[i] = x[i];")], False),
        ([(STORE, "if (i < n) { if (x[i] < 0) return; y[i] = x[i]; }")], False),
        ([(STORE, "if (i < n) y[i] = x[i]; n = 0;")], False),
        ([("256>>>(middle", "128>>>(middle")], False),
        ([(FREE, "std::swap(in, out);")], True),
    ],
)
def test_a_fusion_is_plain_only_if_each_thread_keeps_to_its_own_element(tmp_path, edits, is_plain):
    assert bool(plain_fusion(stand_in_of(tmp_path, edits=edits))) == is_plain


@pytest.mark.parametrize(
    "edits",
    [
        [("(middle, out, n)", "(middle + 1, out, n)")],
        [("int blocks", "float* next = middle + 1; int blocks"), ("(middle, out, n)", "(next, out, n)")],
        [("int blocks", "float* next = middle; ++next; int blocks"), ("(middle, out, n)", "(next, out, n)")],
        [("int blocks", "float* next = middle; std::advance(next, 1); int blocks"), ("(middle, out", "(next, out")],
        [*AS_PARAMETERS, ("a, b, c)", "a, b, &b[1])")],
        [*AS_PARAMETERS, ("c = a;", "c = a + 1;")],
        [*AS_PARAMETERS, ("int main()", "void exported()")],
    ],
)
def test_pointers_that_might_overlap_in_part_are_not_fused(tmp_path, edits):
    with pytest.raises(UnfusableError, match="might overlap"):
        stand_in_of(tmp_path, edits=edits)


@pytest.mark.parametrize(
    ("declared", "parameter", "is_fused"),
    [
        ("struct View { int size; int area() { return size * size; } };", "View", True),
        ("struct View { float* data; __device__ float at(int i) { return data[i]; } };", "View", False),
        ("struct Row { float* data; }; struct View { Row rows[2]; };", "const View*", False),
        ("typedef float* View;", "View", False),
        ("", "cudaTextureObject_t", False),
    ],
)
def test_memory_behind_another_argument_rules_fusion_out(tmp_path, declared, parameter, is_fused):
    edits = [(TOP, f"{TOP}\n{declared}"), ("twice(", f"twice({parameter} view, "), ("(in, middle", "({}, in, middle")]
    with nullcontext() if is_fused else pytest.raises(UnfusableError, match="reach memory"):
        assert plain_fusion(stand_in_of(tmp_path, edits=edits))


def test_scratch_that_is_stored_only_sometimes_stays_in_memory(tmp_path):
    stand_in = stand_in_of(tmp_path, edits=[(STORE, "if (i < n) { if (x[i] > 0) y[i] = x[i]; }")])
    assert "_value" not in plain_fusion(stand_in)


def test_strided_and_two_dimensional_kernels_are_fused_with_their_names_kept_apart(tmp_path):
    loop = "for (int j = {0}; j < n; j += blockDim.x * gridDim.x) {{ float v = x[j]; y[j] = v + {1}; }}"
    edits = [(STORE, loop.format("i", 1)), (f"if (at >= n) return;\n    {SECOND}", loop.format("at", 2))]
    fused = " ".join(plain_fusion(stand_in_of(tmp_path, edits=edits)).split())
    assert fused.count("for (") == 1 and "float v2 = y_value; out[j] = v2 + 2;" in fused
    plane = "int r = blockIdx.y * blockDim.y + threadIdx.y, k = r * n + {0}; if (r < 9 && {0} < n) y[k] = x[{1}];"
    for index, is_plain in (("k", True), ("at * n + r", False)):
        edits = [(STORE, plane.format("i", "k")), (f"if (at >= n) return;\n    {SECOND}", plane.format("at", index))]
        assert bool(plain_fusion(stand_in_of(tmp_path, edits=edits))) == is_plain


@pytest.mark.parametrize(
    ("store", "is_needless"),
    [(STORE, True), ("if (i < n) y[i] += x[i];", False), ("if (i < n) { if (x[i] > 0) y[i] = 1; }", False)],
)
def test_a_memset_may_go_only_if_the_kernel_always_overwrites_it(tmp_path, store, is_needless):
    stand_in = stand_in_of(tmp_path, "cudaMemset(middle, 0, bytes);", TWICE, edits=[(STORE, store)])
    assert overwrites_memset(stand_in) == is_needless


def test_a_geometry_that_no_launch_reads_any_more_is_removed(tmp_path):
    stand_in = stand_in_of(tmp_path, "dim3 halves(2 * blocks);", TWICE, PAIRS.replace("(n + 127) / 128", "halves"))
    fused = stand_in.source(f"{stand_in.heading()} {{ if (n) out[0] = x[0]; }}")
    text = finished(stand_in, *fused).text
    assert "twice_pairs<<<blocks, 256>>>(in, n, out);" in text and "halves" not in text


def test_a_fusion_gives_way_where_another_edit_adds_the_same_name(tmp_path):
    stand_in = stand_in_of(tmp_path)
    source, _ = stand_in.source(f"constexpr int kLanes = 4;\n{stand_in.heading()} {{ out[0] = kLanes; }}")
    other = FileChange(path=source.path, before="", after=f"constexpr int kLanes = 8;\n{stand_in.texts[source.path]}")
    assert with_names_apart(stand_in, source, [other]).text == source.text.replace("kLanes", "kLanesFused")


def test_a_finished_fusion_keeps_an_error_check_and_a_kernel_that_is_still_launched(tmp_path):
    stand_in = stand_in_of(
        tmp_path, TWICE, "cudaGetLastError();", PLUS_ONE, edits=[(FREE, "twice<<<1, 1>>>(in, out, 1);")]
    )
    text = " ".join(finished(stand_in, *stand_in.source(plain_fusion(stand_in))).text.split())
    assert "{ twice_plus_one<<<blocks, 256>>>(in, n, out); cudaGetLastError(); }" in text
    assert "// Fused from twice, then plus_one. __global__ void twice_plus_one(" in text
    assert "void twice(" in text and "void plus_one(" not in text
    assert plain_fusion(stand_in_of(tmp_path, TWICE, PAIRS)) is None


def _second_row(first, between, last):
    return TWICE.replace("in, middle", f"{first}, {between}"), PLUS_ONE.replace("middle, out", f"{between}, {last}")


SPARE = [
    ("*middle, *out;", "*middle, *out, *spare;"),
    ("cudaMalloc(&out", "cudaMalloc(&spare, bytes); cudaMalloc(&out"),
]


@pytest.mark.parametrize(
    ("pointers", "is_scratch"),
    [(("out", "middle", "in"), True), (("out", "spare", "in"), True), (("middle", "spare", "out"), False)],
)
def test_rows_that_differ_only_in_their_pointers_share_a_fusion(tmp_path, pointers, is_scratch):
    rows = rows_of(tmp_path, TWICE, PLUS_ONE, "puts(0);", *_second_row(*pointers), edits=SPARE)
    assert rows[0].form == rows[1].form
    stand_in = StandIn(rows, rows[0].kernels[0])
    assert bool(stand_in.sequence.scratch) == is_scratch
    launches = re.findall(r">>>\((.*)\);", stand_in.source(plain_fusion(stand_in))[0].text)
    assert launches == ["in, middle, n, out", "{}, {}, n, {}".format(*pointers)]


@pytest.mark.parametrize(
    "second",
    [
        _second_row("out", "middle", "out"),
        _second_row("in + 1", "middle", "out"),
        (TWICE, PLUS_ONE.replace("n)", "1)")),
    ],
)
def test_rows_that_differ_otherwise_do_not(tmp_path, second):
    first, second = rows_of(tmp_path, TWICE, PLUS_ONE, "puts(0);", *second)
    assert first.form != second.form


def test_each_rows_own_pointers_must_not_overlap(tmp_path):
    edits = [("*middle, *out;", "*middle, *out, *inside;"), ("int blocks", "inside = out + 1; int blocks")]
    rows = rows_of(tmp_path, TWICE, PLUS_ONE, "puts(0);", *_second_row("inside", "middle", "out"), edits=edits)
    with pytest.raises(UnfusableError, match="might overlap"):
        StandIn(rows, rows[0].kernels[0])
