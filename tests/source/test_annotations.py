import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kopt_daemon.model.plan import Range, Tolerance, Tunable
from kopt_daemon.model.source import Source
from kopt_daemon.source.annotations import KEYWORDS, Argument, read_annotations
from kopt_daemon.source.kernels import find_kernels

KERNEL = "template <int R>\n__global__ void conv2d(float* x, int n) {}\n"


def read(above, path="/nowhere/k.cu"):
    source = Source(path=str(path), text=f"{above}\n{KERNEL}")
    return read_annotations(source, find_kernels(source)[-1])


def test_the_whole_syntax(tmp_path):
    (tmp_path / "ref.py").touch()
    (tmp_path / "inputs.py").touch()
    found = read("\r\n".join(f"// kopt: {word} {each.example}" for word, each in KEYWORDS.items()), tmp_path / "k.cu")
    assert found.findings == []
    assert found.dimensions == ("B", "N")
    assert found.arguments == {"ids": Argument(2, ("tokens",), None, Range(low="0", high="vocab"))}
    assert found.launch == ("B, 256, 1024", 3)
    assert found.instances == [("conv2d<3>", 4)]
    assert (found.assumptions, found.alignments) == ([("N % 8 == 0", 5)], {"x": ("16", 5)})
    assert found.tolerance == Tolerance(rtol=1e-2, atol=1e-3)
    assert found.tunables == [Tunable(name="TILE", values=("16", "32", "64"))]
    assert found.functions == {"reference": f"{tmp_path}/ref.py:softmax", "setup": f"{tmp_path}/inputs.py:make_graph"}
    assert found.keep == ["the order of equal keys"]


@pytest.mark.parametrize(
    ("above", "kept"),
    [
        ("// kopt: keep a; b\n\n// prose\n", ["a; b"]),
        ("// kopt: keep a\r// kopt: keep b\r\n\f\n// kopt: keep c", ["a", "b", "c"]),
        ("/// kopt: keep a\n/**\n * Doxygen.\n */", ["a"]),
        ("// kopt: keep a\n/* one line */", ["a"]),
        ("// kopt: keep a\n__global__ void other() {}\n// kopt: keep b", ["b"]),
        ("// kopt: keep a\n__global__ void other() {} /* done */", []),
    ],
)
def test_annotations_belong_to_the_next_kernel(above, kept):
    assert read(above).keep == kept


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("shape n=1", "Did you mean `shapes`?"),
        ("arg", "has nothing after it"),
        ("arg x", "not a valid `arg`"),
        ("arg x[n +]", "is not an expression"),
        ("arg x[n] = randint(3)", "needs two bounds"),
        ("arg x[n] = open(1)", "The functions are"),
        ("arg x[n]; x[1]", "already described"),
        ("launch <<<1>>>", "not a valid `launch`"),
        ("instance k", "not a valid `instance`"),
        ("assume aligned(x, 12)", "power of two"),
        ("tolerance rtol=-1", "not a valid `tolerance`"),
        ("tune TILE 16", "not a valid `tune`"),
        ("reference missing.py:f", "does not exist"),
    ],
)
def test_a_mistake_stands_on_its_comment(line, message):
    found = read(f"\n// kopt: {line}\n// kopt: keep going")
    assert [(each.line, each.severity) for each in found.findings] == [(2, "error")]
    assert message in found.findings[0].message
    assert found.keep == ["going"]


@settings(deadline=None)
@given(
    st.sampled_from(list(KEYWORDS)), st.text("xn01 [](),;=<>.:+-inrtolaged") | st.text(st.characters(min_codepoint=32))
)
def test_any_line_is_read_or_reported_in_place(keyword, body):
    found = read(f"// kopt: {keyword} {body} ")
    assert len(found.lines) == 1
    assert [each.line for each in found.findings] in ([], [1])
