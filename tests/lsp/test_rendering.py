"""What a measured kernel looks like. The figures are fixtures; the functions need no server and no GPU."""

import re
from datetime import UTC, datetime

import pytest
from lsprotocol import types
from markdown_it import MarkdownIt

from kopt_daemon.core.device import DeviceFacts
from kopt_daemon.core.finding import Ceilings, Diagnosis, Finding, Headroom
from kopt_daemon.core.outcome import Coverage, MissedLine, Outcome, Timing
from kopt_daemon.core.run import Measurement
from kopt_daemon.core.source import Project, Source
from kopt_daemon.service.protocol import KernelReport, LaunchSummary
from kopt_lsp.features.actions import kernel_actions
from kopt_lsp.features.diagnostics import diagnostics, for_finding
from kopt_lsp.features.hovers import hover_at
from kopt_lsp.features.inlay_hints import hints
from kopt_lsp.features.lenses import entries
from kopt_lsp.markup import literal, prose
from kopt_lsp.snapshot import Learned, Snapshot
from kopt_lsp.state import Document, Timed
from kopt_lsp.view import KernelView, view_of

HELPER = "__device__ float twice(float x) { return 2 * x; }\n"
KERNEL = """\
__global__ void k(float* x, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) x[i * 8] = twice(i);
}
"""
REST = "__global__ void other(int* y) { *y = 1; }\nvoid run(float* x, int n) { k<<<n, 256>>>(x, n); }\n"
TEXT = HELPER + KERNEL + REST
GPU = DeviceFacts(id="0", name="Card A")
HEADLINE = "965 µs · L2-bound · 13% of limit · n=64"


def timing(us, n=64):
    return Timing(shape={"n": n}, median_us=us, interval_us=(us - 1, us + 1), samples=50)


def finding(basis, code="uncoalesced-access"):
    return Finding(code=code, line=4, severity="warning", message=basis, basis=basis, evidence="32 sectors", share=0.7)


def snapshot(text):
    return Snapshot("file:///k.cu", 1, Source(path="/k.cu", text=text), Project(), "utf-16")


def test_only_a_guess_at_performance_is_called_predicted():
    index, remark = snapshot(TEXT).index, {"evidence": "", "code": "kopt-toml"}
    findings = (finding("predicted"), finding("predicted", "no-launch"), finding("predicted").model_copy(update=remark))
    assert [for_finding(index, each).message.endswith("(predicted)") for each in findings] == [True, False, False]


def measured(edited=TEXT, **diagnosis):
    """A document that was checked, timed and profiled as TEXT, and then edited."""
    document = Document(snapshot(TEXT))
    site, state = document.snapshot.sites["k"], document.kernels["k"]
    launch = LaunchSummary(origin="inferred", dimensions=("n",), buffers={"x": "f32[8*n]"})
    predicted = (finding("predicted"), finding("predicted", "fp64-use"))
    report = KernelReport(name="k", line=2, fingerprint="c", registers=10, launch=launch, findings=predicted)
    ceilings = Ceilings(bytes_per_second=4e12, fp32_per_second=5e13, launch_floor_us=2)
    room = Headroom(limit="memory", fraction=0.13, best_us=125, bytes_moved=5e8, ceilings=ceilings)
    fields = {"findings": (finding("measured"),), "headroom": room, "line_shares": {4: 0.7, 3: 0.01}} | diagnosis
    state.report = Learned(site, report)
    state.timed = Learned(site, Timed((timing(965),), GPU, "c"))
    state.diagnosis = Learned(site, Diagnosis(shape={"n": 64}, bound="memory", label="L2-bound", summary="", **fields))
    document.snapshot = snapshot(edited)
    return document


def shown(document):
    """The lens, each finding with the text of its line, and each inlay hint with the text of its line."""
    view, lines = view_of(document, "k"), document.snapshot.index.lines
    found = [(item.message, lines[item.range.start.line].split()[0]) for item in diagnostics(view)[1:]]
    hinted = [(hint.label, lines[hint.position.line].split()[0]) for hint in hints(document, range(99))]
    return entries(view)[1][0], found, hinted


@pytest.mark.parametrize(
    "edited",
    [
        TEXT,
        "// a comment\n\n" + TEXT,
        TEXT.replace("    int i", "    // a comment\n    int i").replace("(i);", "(i); // another"),
        TEXT.replace("*y = 1", "*y = 2"),
        HELPER + REST.replace("void run", KERNEL + "void run"),
    ],
    ids=["unchanged", "shifted", "comments inside", "another kernel", "moved"],
)
def test_a_measurement_follows_edits_that_leave_the_code_alone(edited):
    assert shown(measured(edited)) == (HEADLINE, [("measured", "if")], [("70% of time", "if")])


@pytest.mark.parametrize(("old", "new"), [("i * 8", "i * 4"), ("2 * x", "3 * x"), ("256>>>", "128>>>")])
def test_an_edit_to_the_kernel_a_helper_or_the_launch_makes_it_stale(old, new):
    lens, found, hinted = shown(measured(TEXT.replace(old, new)))
    assert lens == "stale: was 965 µs · 10 registers · inferred launch"
    assert {message for message, _ in found} == {"predicted (predicted)"}
    assert hinted == []


def test_a_timed_kernels_lens_keeps_its_buttons_before_the_launch():
    titles = [title for title, _ in entries(view_of(measured(), "k"))]
    assert titles == ["Optimize", HEADLINE, "Profile", "History", "inferred launch"]


def test_predictions_stand_where_there_were_no_counters():
    _, found, _ = shown(measured(note="Counters are denied."))
    assert [message for message, _ in found] == ["measured", "predicted (predicted)"]


@pytest.mark.parametrize(
    ("outcome", "in_lens", "warning"),
    [
        (Outcome(verdict="slower", reason="", speedup=1 / 1.18), "(18% slower)", "18% slower"),
        (Outcome(verdict="wrong", reason="output differs at N=1001"), "(output changed)", "differs at N=1001"),
        (Outcome(verdict="faster", reason="", speedup=2), "(2.00× faster)", None),
    ],
)
def test_the_review_of_an_edit(outcome, in_lens, warning):
    view = view_of(measured(), "k")
    view.state.review = Learned(view.site, outcome)
    assert entries(view)[1][0].startswith(f"965 µs {in_lens}")
    warnings = [item.message for item in diagnostics(view) if item.code == "edit-review"]
    assert [warning in text for text in warnings] == ([True] if warning else [])


def test_the_lines_of_an_edit_that_never_ran_are_marked():
    view = view_of(measured(), "k")
    coverage = Coverage(missed=(MissedLine(file="/k.cu", line=4, why="no input reached it"),))
    view.state.review = Learned(view.site, Outcome(verdict="unverified", reason="", coverage=coverage))
    moved = KernelView(snapshot("\n" + TEXT).sites["k"], view.state)
    (mark,) = (item for item in diagnostics(moved) if item.code == "unverified")
    assert (mark.range.start.line, mark.message) == (4, "This change is not verified: no input reached it.")


def test_history_never_mixes_shapes_or_gpus_and_offers_each_other_version():
    def entry(fingerprint, us, n=64, device=GPU, **more):
        fields = {"fingerprint": fingerprint, "timing": timing(us, n), "device": device}
        return Measurement(
            file="/k.cu", kernel="k", measured_at=datetime(2030, 6, 15, 12, tzinfo=UTC), **fields, **more
        )

    document = measured()
    document.kernels["k"].history = (
        entry("a", 1930, commit="abcdef012"),
        entry("b", 10, n=8),
        entry("b", 20, device=DeviceFacts(id="0", name="Card B")),
        entry("c", 900),
        entry("c", 965, author="model"),
    )
    text = hover_at(document, types.Position(1, 16)).contents.value
    tables = text.split("**n=")[1:]
    assert [table.splitlines()[0] for table in tables] == ["64 on Card A** █▅", "64 on Card B** █", "8 on Card A** █"]
    assert re.sub(r"2030-06-\S+ \S+", "DATE", tables[0]).splitlines()[3:5] == [
        "v3  965 µs   2.00× faster  DATE           by the model",
        "v1  1.93 ms                DATE  abcdef0  by the user",
    ]
    restores = [action.command.arguments[2] for action in kernel_actions(view_of(document, "k"))[2:]]
    assert restores == ["b", "a"]


def test_hover_on_a_flagged_line_gives_the_evidence():
    text = hover_at(measured("\n" + TEXT), types.Position(4, 10)).contents.value
    assert text == "**uncoalesced-access** · measured · 70% of the time\n\n**Evidence:** 32 sectors"


@pytest.mark.parametrize(
    "text",
    [
        "[run](command:kopt.restart) ![x](https://example.com/x.png) <img src=x> <https://example.com>",
        "`a``[x](y)`b` ``` `[x](y)` \\`[x](y)\\` `unclosed [x](y)",
        "`a`\n\n# title\n[x]: command:y\n[x] __global__ *p * q | &lt;",
    ],
)
def test_foreign_text_stays_text(text):
    def tokens(markdown):
        (inline,) = [token for token in MarkdownIt().parse(markdown) if token.type == "inline"]
        return inline.children

    assert {token.type for token in tokens(prose(text))} <= {"text", "code_inline"}
    assert [(token.type, token.content) for token in tokens(literal(text))] == [("text", " ".join(text.split()))]
