"""A search's status, messages and result, in the real server with a scripted daemon."""

import asyncio
import re
from html import unescape

import pytest

from kopt_daemon.core.errors import InputError, Remedy, UnavailableError
from kopt_daemon.core.events import Progress
from kopt_daemon.core.outcome import Outcome, ShapeComparison, Timing
from kopt_daemon.core.run import Usage
from kopt_daemon.core.source import FileChange
from kopt_daemon.diagnosis.diagnose import diagnose
from kopt_daemon.service.protocol import StoredDiagnosis
from kopt_lsp import advice
from kopt_lsp.features import offers
from tests.lsp.scripted import GPU, TEXT, rewritten
from tests.recordings.ncu import recorded

PROGRAM = TEXT + "int main() {\n    int* x = 0;\n\n    a<<<1, 1>>>(x);\n}\n"
REVIEW = "Review: verified, not timed"


async def searching(session, text=PROGRAM, kernel="a", **options):
    await session.open_in_extension(text, **options)
    await session.run("kopt.optimize", kernel)
    return session.daemon.searches[-1]


async def found(session, text=PROGRAM, kernel="a", **offer):
    search = await searching(session, text, kernel)
    search.offer(**offer)
    search.finish()
    await session.settle()


async def apply(session, kernel="a"):
    await session.run("kopt.reviewOffer", kernel)
    await session.run("kopt.applyOffer", kernel)


async def panel(session, kernel="a"):
    return unescape((await session.ask("kopt/panel", uri=session.uri, kernel=kernel))["html"])


async def test_a_slow_step_shows_its_age_and_the_tokens_and_hint_reach_the_panel(session):
    await session.open_in_extension()
    await session.run("kopt.optimize", "b", "keep the <loop>")
    (search,) = session.daemon.searches
    assert search.record.run.hint == "keep the <loop>"
    search.report(Progress(message="Model: busy", usage=Usage(input_tokens=1200, output_tokens=30, cost=0.25)))
    search.step("waiting for the model")
    session.server.documents[session.uri].kernels["b"].job.step_started -= 46
    await session.settle()
    step = "Conversation 1: waiting for the model (45 s)"
    assert session.titles()[1] == ["Optimizing…", "Cancel optimizing", step]
    assert session.sent("$/progress")[-1]["value"]["message"] == step
    assert [job["text"] for job in session.sent("kopt/changed")[-1]["jobs"]] == [f"Optimizing · {step}"]
    page = await panel(session, "b")
    assert all(text in page for text in (step, "keep the <loop>", "1,200 tokens in, 30 out · cost 0.25"))


@pytest.mark.parametrize("remedy", Remedy)
async def test_a_message_fits_and_names_the_editors_own_way_out(session, remedy):
    search = await searching(session)
    search.finish(
        UnavailableError("The server said " + "no " * 200).advise(remedy, "Pass --flag, or set KOPT_VARIABLE.")
    )
    await session.settle()
    (message,) = session.messages
    assert len(message) < 300 and message.endswith(advice.ADVICE[remedy].sentence)
    assert not re.search("--flag|KOPT_VARIABLE", message + await panel(session))
    if option := advice.ADVICE[remedy].option:
        await session.press(advice.ADVICE[remedy].button)
        assert session.sent("kopt/openSetting") == [{"name": option}]


async def test_a_bad_value_is_blamed_on_the_editors_setting(session):
    await session.open_in_extension(device="fastest")
    (message,) = session.messages
    assert message.startswith("The setting `kopt.device` is `fastest`. Set it to auto")
    await session.press("Open Setting")
    assert session.sent("kopt/openSetting") == [{"name": "device"}]


async def test_the_time_budget_reaches_the_daemon(session):
    assert (await searching(session, maxSeconds=77)).record.settings.budget.seconds == 77


@pytest.mark.parametrize(
    ("llm", "provider"), [("", "openai"), ("openai", "openai"), ("anthropic", "anthropic"), ("Anthropic", "anthropic")]
)
async def test_the_models_options_reach_the_daemon(session, llm, provider):
    options = {"baseUrl": "http://127.0.0.1:1", "model": "m", "effort": "low", "maxOutputTokens": 900}
    model = (await searching(session, llm=llm, **options)).record.settings.llm
    assert (model.provider, model.base_url, model.model, model.effort, model.max_output_tokens) == (
        provider,
        *options.values(),
    )


async def test_an_interrupted_search_keeps_its_best_and_one_click_resumes_it(session):
    search = await searching(session)
    search.offer()
    session.daemon.die()
    await session.settle()
    assert session.titles()[0][:3] == ["Optimize", REVIEW, "Resume"]
    await session.press("Resume")
    assert [each.record.run.run_id for each in session.daemon.searches] == [search.record.run.run_id]
    assert session.titles()[0] == ["Optimizing…", "Cancel optimizing", REVIEW]


async def test_a_renamed_kernels_search_can_still_be_cancelled(session):
    await searching(session)
    await session.type(PROGRAM.replace("void a(", "void c("))
    assert "not in the file now" in await panel(session)
    await session.run("kopt.cancel", "a")
    assert session.daemon.searches == session.sent("kopt/changed")[-1]["jobs"] == []


async def test_a_button_keeps_its_overload_when_another_is_typed_above_it(session):
    await found(session)
    await session.type(overloaded := "__global__ void a(float* x) { *x = 1; }\n" + PROGRAM)
    assert [REVIEW in titles for titles in session.titles()] == [False, True, False]
    await apply(session)
    assert session.text == overloaded.replace(PROGRAM, rewritten(PROGRAM))


@pytest.mark.parametrize(
    ("old", "new", "verified_again"),
    [
        ("*x = 2;", "*x = 2; half_typed(", False),
        ("int main", "// note\nint unrelated;\nint main", False),
        ("x = 0;\n", 'x = 0;\n    puts("hi");\n', True),
        ("__global__ void b", "#include <cstdio>\n__global__ void b", True),
    ],
)
async def test_typing_outside_the_kernel_and_its_launch_does_not_hold_a_result(session, old, new, verified_again):
    await found(session)
    await session.type(typed := PROGRAM.replace(old, new))
    assert REVIEW in session.titles()[0]
    await apply(session)
    assert session.text == rewritten(typed)
    assert ("reverify a" in session.daemon.asked) == verified_again
    assert session.titles()[0][:2] == ["Optimize", "not timed · inferred launch"]


async def test_a_result_that_fails_on_the_newer_text_is_not_applied_and_not_lost(session):
    await found(session)
    await session.type(typed := PROGRAM.replace("x = 0;", "x = new int;"))
    session.daemon.verdict = Outcome(verdict="wrong", reason="x differs.")
    await apply(session)
    assert session.text == typed and "(x differs)" in session.messages[-1]
    await session.type(PROGRAM)
    await apply(session)
    assert session.text == rewritten(PROGRAM)


async def test_what_is_typed_while_a_result_is_verified_again_is_kept(session):
    await found(session)
    await session.type(typed := PROGRAM.replace("x = 0;", "x = new int;"))
    session.daemon.gpu_free.clear()
    await apply(session)
    assert session.titles()[0][:2] == ["Verifying…", "Cancel verifying"]
    await session.type(f"// typed\n{typed}")
    session.daemon.gpu_free.set()
    await session.settle()
    assert session.text == f"// typed\n{rewritten(typed)}"


async def test_a_failed_search_leaves_the_earlier_result(session):
    await found(session)
    await session.run("kopt.optimize", "a")
    session.daemon.searches[0].fail(InputError("No."))
    await session.settle()
    await apply(session)
    assert session.text == rewritten(PROGRAM)


async def test_any_client_is_asked_only_in_a_pause_and_sees_every_file_first(session, tmp_path, monkeypatch):
    monkeypatch.setattr(offers, "TYPING_PAUSE_SECONDS", 3600)
    (other := tmp_path / "run.cu").write_text("int blocks = 1;\n")
    change = FileChange(path=str(other), before="int blocks = 1;\n", after="int blocks = 2;\n")
    await session.open(PROGRAM, {"window": {"showMessage": {}, "showDocument": {"support": True}}}, measure="off")
    await session.run("kopt.optimize", "a")
    await session.type(f"// typing\n{PROGRAM}")
    session.daemon.searches[0].offer(others=[change])
    session.daemon.searches[0].finish()
    await session.settle()
    assert session.sent("window/showMessageRequest") == session.sent("window/showDocument") == []
    await session.run("kopt.reviewOffer", "a")
    assert "Files: k.cu, run.cu" in session.messages[-1]
    (shown,) = session.sent("window/showDocument")
    patch = await asyncio.to_thread(next(session.server.scratch.iterdir()).read_text)
    assert not shown["takeFocus"] and "+int blocks = 2;" in patch and "{ x[0] = 1; }" in patch


async def test_a_timed_result_is_profiled_beside_the_original(session):
    """The counters are recorded ones of two transposes."""
    before, after = (Timing(shape={"n": 8}, median_us=us, interval_us=(us, us), samples=9) for us in (2, 1))
    row = ShapeComparison(shape={"n": 8}, original=before, candidate=after, speedup=2, interval=(2, 2))
    session.daemon._diagnose = lambda request, _: StoredDiagnosis(
        diagnosis=diagnose(recorded("transpose_tiled" if "x[0]" in request.source.text else "transpose", "h100"))
    )
    search = await searching(session, measure="profile")
    search.offer(Outcome(verdict="faster", reason="", speedup=2, shapes=(row,), device=GPU))
    search.finish()
    await session.settle()
    assert [each.timing for each in session.daemon.requests if each.method == "diagnose"] == [before, after]
    hover = await session.ask(
        "textDocument/hover", textDocument={"uri": session.uri}, position={"line": 0, "character": 16}
    )
    assert re.search(r"Why it is faster.*Gone: .*Sectors a global store: 32.0 → 4.0", hover["contents"]["value"], re.S)
    assert "measured by Nsight Compute" in await panel(session)
