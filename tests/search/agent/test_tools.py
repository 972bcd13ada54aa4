"""What each tool does and answers. Kernels really compile where the answer depends on it; verdicts are scripted."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kopt_daemon.core.device import CPU
from kopt_daemon.core.errors import Remedy, UnavailableError
from kopt_daemon.core.outcome import Coverage, MissedLine, Outcome
from kopt_daemon.core.settings import Budget, Settings
from kopt_daemon.core.source import Project, Source
from kopt_daemon.llm.messages import ToolCall
from kopt_daemon.search.agent.replacing import replaced
from kopt_daemon.search.agent.target import CodeView
from kopt_daemon.search.agent.tools import TOOLS, Substitution, ToolCallError, read_call
from kopt_daemon.search.driver import SearchDriver
from kopt_daemon.source.declarations.kernels import find_kernels
from kopt_daemon.source.text.files import read_source
from kopt_daemon.targets.cuda.candidate import prepare_candidate
from kopt_daemon.targets.cuda.search.target import optimize
from kopt_daemon.workload.prepare import prepare
from tests.search.scripted import ScriptedExecutor, ScriptedModel, call
from tests.search.test_search import FIXED, kernel, proposal, search

PROBE = """\
__global__ void kopt_probe(float4* y, int n) { if (blockIdx.x < n) y[blockIdx.x] = make_float4(1, 2, 3, 4); }
void run(float4* y, int n) { kopt_probe<<<n, 1>>>(y, n); }
"""


class CompilingExecutor(ScriptedExecutor):
    async def prepare(self, source, kernel, project, arch=None):
        return prepare(source, kernel, project, "sm_90")

    async def prepare_candidate(self, original, text, others=()):
        return prepare_candidate(original, text, others)


class UntimedExecutor(ScriptedExecutor):
    def __init__(self):
        super().__init__(facts=CPU)

    async def judge(self, original, candidate, options):
        outcome = await super().judge(original, candidate, options)
        return outcome if outcome.rejected else Outcome(verdict="correct", reason="It matches.", device=CPU)


def edit(*pairs, **more):
    return call("edit", summary="s", replace=[{"old": old, "new": new} for old, new in pairs], **more)


async def answers(store, *calls, executor=None, text=FIXED):
    """The run, and the result of each call of one reply."""
    model = ScriptedModel({"r1.p1": "".join(calls)})
    run = await search(store, text, executor, model, rounds=1, proposals=1)
    return run, [each.text for each in model.questions["r1.p1.turn2"].messages[2:]]


async def test_a_rejected_edit_is_mended_by_a_replacement_and_a_submit_after_it_is_not_run(store):
    typo, submit = call("edit", summary="s", code=kernel("typo")), call("submit", notes="")
    run, (failed, skipped, mended, diff) = await answers(
        store, typo, submit, edit(("int   typo", "int speed_2")), call("read", against="1.1")
    )
    assert failed == '1.1 is invalid: kernel.cu:3: identifier "typo" is undefined\nLine 3 is: int typo = 0;'
    assert skipped.startswith("Not run") and mended.startswith("1.2 is faster") and run.speedup == 2.0
    assert "-    int typo = 0;\n+    int speed_2 = 0;" in diff


@pytest.mark.parametrize(
    ("mistake", "answer"),
    [
        (call("shell", command="ls"), "no tool `shell`"),
        (call("read", file=".env"), "file: Extra inputs"),
        (call("read", version="7.7"), "no version `7.7`"),
        ('<tool name="sweep">{"constants": </tool>', "not understood"),
        (call("edit", summary="s"), "give `code` or `replace`"),
        (edit(("blockIdx.x", "0")), "matches 2 places"),
        (edit(("= 3 * x[blockIdx.x];", "")), "the nearest is `y[blockIdx.x] = 2 * x[blockIdx.x];`"),
        (edit(("keep the sign of zero", "tolerance rtol=1")), "not in the code"),
        (edit(("twice(const", "other(const")), "no longer define twice"),
        (call("sweep", constants="kMissing=1,2"), "`kMissing` is not a constant"),
        (call("sweep", constants="A=1,2,3,4,5,6,7,8,9; B=1,2,3,4,5,6,7,8"), "72 combinations"),
        (call("time", shapes="rows=4"), "rows"),
        (call("assembly", ptx=True, start=9999), "rows"),
        (call("probe", code=PROBE.replace("kopt_probe", "twice")), "named `kopt_probe`"),
    ],
)
async def test_a_mistaken_call_is_answered_and_changes_nothing(store, mistake, answer):
    run, (result,) = await answers(store, mistake)
    assert answer in result and (run.status, run.trials) == ("done", 0)


async def test_a_sweep_goes_on_from_its_fastest_combination(store):
    def script(text, _options):
        rows, depth = (int(re.search(rf"{name} = (\d)", text)[1]) for name in ("kRows", "kDepth"))
        return "a stage is lost" if depth == 5 else float(rows * depth)

    code = "constexpr int kRows = 1;\nconstexpr int kDepth = 2;\n" + kernel("used").replace("0", "kRows + kDepth")
    run, (_, swept, read) = await answers(
        store,
        *(call("edit", summary="s", code=code), call("sweep", constants="kRows=1,3; kDepth=2,3,5"), call("read")),
        executor=ScriptedExecutor(script),
    )
    assert swept.startswith("1.2 is faster") and "\nkRows=3 kDepth=3: 9.00x\nkRows=3 kDepth=2: 6.00x" in swept
    assert "kRows=1 kDepth=5: wrong: a stage is lost" in swept and "kRows = 3;" in read
    assert run.speedup == 9.0 and not run.offer.outcome.screening


async def test_a_version_that_fails_only_the_whole_gate_is_rejected_by_its_edit(store):
    executor = ScriptedExecutor(lambda _, options: "a race" if options.sanitizer else 2.0)
    run, (made, timed) = await answers(store, edit(("2 *", "2.f *")), call("time", shapes="n=64"), executor=executor)
    assert made == timed == "1.1 is wrong: a race" and run.offer is None


async def test_with_no_gpu_no_tool_gives_a_time_and_only_a_submission_is_offered(store):
    first, second = (call("edit", summary=mark, code=kernel(mark)) for mark in ("one", "two"))
    asking = [call("time", shapes="n=64"), call("sweep", constants="A=1,2"), call("profile")]
    model = ScriptedModel(
        {"r1.p1": "".join([first, second, *asking]), "r1.p1.turn2": call("submit", version="1.1", notes="")}
    )
    run = await search(store, executor=UntimedExecutor(), model=model)
    question = model.questions["r1.p1.turn2"]
    assert all("no gpu is attached" in each.text.lower() for each in question.messages[2:])
    assert not re.search(r"`(time|sweep)`|name='(time|sweep)'", f"{question.system} {question.tools}")
    assert not any("µs" in each.text or "`best`" in each.text for each in question.messages)
    assert (run.offer.method, run.verdict) == ("redesign: one", "correct")


async def test_a_model_is_not_told_to_use_the_command_line(store):
    class SmallCard(ScriptedExecutor):
        async def bench(self, prepared, shapes):
            if shapes[0]["n"] == 99:
                raise UnavailableError("It needs 9 TiB.").advise(Remedy.SHAPES, "Choose smaller --shapes.")
            return await super().bench(prepared, shapes)

    executor = SmallCard(
        lambda text, _: "It hangs at --n. Pass --no-sanitizer or wait. Fix it." if "hang" in text else 1.0
    )
    calls = call("time", shapes="n=99"), call("edit", summary="", code=kernel("hang"))
    _, (timed, edited) = await answers(store, *calls, executor=executor)
    assert timed == "It needs 9 TiB. Give smaller `shapes`." and "It hangs at --n. Fix it." in edited


async def test_nor_does_it_hear_of_a_check_that_only_a_winner_gets(store):
    class Unsanitized(ScriptedExecutor):
        async def judge(self, original, candidate, options):
            outcome = await super().judge(original, candidate, options)
            return outcome.model_copy(
                update={"reason": "It ran. Not run: compute-sanitizer (skipped by --no-sanitizer)."}
            )

    _, (edited,) = await answers(store, call("edit", summary="", code=kernel("other")), executor=Unsanitized())
    assert "It ran." in edited and "sanitizer" not in edited


async def test_no_reply_is_paid_for_if_the_cpu_device_cannot_run_the_kernel(store):
    def script(*_):
        raise UnavailableError("The CPU device cannot run CUB.")

    with pytest.raises(UnavailableError, match="CUB"):
        await search(store, executor=ScriptedExecutor(script, CPU), model=(model := ScriptedModel({})))
    assert not model.asked


async def test_a_conversation_that_just_stops_has_its_best_version_submitted(store):
    made = "".join(call("edit", summary=mark, code=kernel(mark)) for mark in ("fine", "broken"))
    model = ScriptedModel({"r1.p1": made, "r1.p1.turn2": "That is all I can do."})
    run = await search(store, executor=UntimedExecutor(), model=model, proposals=1)
    assert (run.offer.method, list(model.asked)) == ("redesign: fine", ["r1.p1", "r1.p1.turn2"])


async def test_code_keeps_what_it_needs_of_its_base_and_nothing_else(store):
    launch = "// kopt: launch <<<n, 1, 0>>>\n"
    first = "#include <cuda_fp16.h>\nconstexpr int kDepth = 3;\n" + kernel("speed_2").replace("0", "kDepth")
    edits = [first, launch + kernel("speed_3").replace("0", "kDepth"), launch + kernel("speed_4")]
    run, _ = await answers(store, *(call("edit", summary="s", code=code) for code in edits))
    _, _, second, third = (version.text for version in await store.versions(run.run_id))
    assert "kDepth = 3" in second and "kDepth" not in third and "cuda_fp16" not in third


async def test_a_whole_reply_does_not_inherit_a_rejected_ones_helpers(store):
    first = proposal("uses", "__constant__ int broken = 1;\n").replace("= 0", "= broken")
    assert (await search(store, model=ScriptedModel({"r1.p1": first, "r1.p1.fix1": proposal("speed_2")}))).speedup == 2


async def test_machine_code_probes_and_other_shapes(store):
    calls = [call("assembly"), call("assembly", ptx=True), call("probe", code=PROBE, shapes="n=64; n=128")]
    calls += [call("time", shapes="n=33"), call("lookup", words="bank conflict")]
    run, (sass, ptx, probed, timed, found) = await answers(store, *calls, executor=CompilingExecutor())
    assert "1 LDG.E" in sass and "y[blockIdx.x] = 2 * x[blockIdx.x];" in sass and "ld.global" in ptx
    assert "100 µs at n=64; 100 µs at n=128" in probed and "STG.E.128" in probed and run.trials == 0
    assert timed == "n=33: 100 µs, and the original 100 µs (1.00x)"
    assert found.split("\n")[1].startswith(("- bank-conflicts", "- warp-shuffles")) and "XOR-swizzle" in found


async def test_an_edit_lists_every_compile_error_and_may_change_a_constant_of_the_launch(store):
    text = "#define LANES 1\nconstexpr int kUnused = 2;\n" + FIXED.replace("<<<n, 1>>>", "<<<n, LANES>>>")
    typos = edit(("LANES 1", "LANES (1)"), ("    y[", "    first;\n    second;\n    y["))
    _, (failed, read) = await answers(store, typos, call("read"), executor=CompilingExecutor(), text=text)
    assert all(part in failed for part in ('"first" is undefined', '"second" is undefined', "Line 6 is: second;"))
    assert "#define LANES (1)" in read and "kUnused" not in read


async def test_no_tool_reads_beyond_the_kernels_code(store, tmp_path):
    secrets = {
        ".env": "MARKED_env\n",
        "notes.txt": "MARKED_notes\n",
        "../outside.h": "__device__ int v = MARKED_far;\n",
    }
    secrets |= {"setup.py": "open(__file__ + '.ran', 'w')\n", ".git/config": "MARKED_git\n"}
    host = 'int main() {\n    const char* password = "MARKED_host";\n}\n'
    for name, text in (secrets | {"k.cu": FIXED.partition("\n")[2] + host}).items():
        (file := tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    lines = [f'#include "{name}"' for name in (".env", "notes.txt", "../outside.h", ".git/config")]
    lines += ['#line 1 "notes.txt"\nmistake;', '/* load_inline ["-include", "notes.txt"] */']
    attempts = [[edit(("__global__", f"{line}\n__global__"), ("2 *", "v *")), call("read")] for line in lines]
    attempts += [[call("probe", code=f"{line}\n{PROBE.replace('1, 2', 'v, 2')}") for line in lines]]
    attempts[-1] += [call("probe", code=f"// kopt: setup setup.py:make\n{PROBE}"), edit(('password = "M', ""))]
    attempts[-1] += [edit(("    y[", 'static_assert(false, "k.cu:9"); y[')), call("assembly")]
    names = ["r1.p1", *(f"r1.p1.turn{number}" for number in range(2, 9))]
    model = ScriptedModel(dict(zip(names, map("".join, attempts), strict=False)))
    source, settings = read_source(tmp_path / "project/k.cu"), Settings(budget=Budget(rounds=1, proposals=1))
    original = prepare(source, find_kernels(source)[0], Project(), "sm_90")
    await optimize(original, (), SearchDriver(settings, CompilingExecutor(), store, model, lambda _: None))
    results = [each for each in model.questions[names[-1]].messages if each.role == "tool"]
    assert all(each.text.startswith("Nothing was changed") for each in results[: 2 * len(lines) : 2])
    assert [each.is_error for each in results[2 * len(lines) :]] == [True] * len(lines) + [False, True, True, True]
    assert "static assertion failed" in results[-2].text and "not in the code" in results[-3].text
    assert "MARKED" not in str(model.questions) and not (tmp_path / "project/setup.py.ran").exists()


def test_a_replacement_ignores_spacing_and_keeps_the_files_line_ends():
    source = Source(path="k.cu", text="a();\r\n\tif (x)\r\n\t\tb();\r\nb();\r\n")
    view = CodeView("", {"k.cu": frozenset({1, 2, 3})})
    changes = [Substitution(old="  if (x)\n    b();\n", new="  c();\n\td();\n"), Substitution(old="d()", new="e()")]
    assert replaced(source, view, changes).text == "a();\r\n\tc();\r\n\te();\r\nb();\r\n"


def test_schemas_are_flat_and_every_argument_is_described():
    for spec in (tool.spec() for tool in TOOLS):
        assert spec.description and not re.search(r"\$ref|anyOf|title", json.dumps(spec.parameters))
        assert all(each["description"] for each in spec.parameters["properties"].values())


@given(
    st.sampled_from([tool.name for tool in TOOLS]),
    st.text() | st.dictionaries(st.text(), st.integers()).map(json.dumps),
)
def test_any_arguments_are_read_or_refused(name, arguments):
    try:
        assert read_call(ToolCall(id="", name=name, arguments=arguments), TOOLS).name == name
    except ToolCallError as error:
        assert len(str(error)) < 600


async def test_a_dropped_line_that_never_ran_is_quoted_from_the_original(store):
    class Dropping(ScriptedExecutor):
        async def judge(self, original, candidate, options):
            missed = MissedLine(file="kernel.cu", line=3, why="dropped", of_original=True)
            return Outcome(verdict="unverified", reason="kernel.cu:3: dropped.", coverage=Coverage(missed=(missed,)))

    _, (result,) = await answers(store, call("edit", summary="s", code=kernel("speed_2")), executor=Dropping())
    assert result.endswith(f"Line 3 is: {FIXED.splitlines()[2].strip()}") and "speed_2" not in result
