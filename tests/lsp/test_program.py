"""The program's job through the language server, in a client that is not the extension."""

import asyncio
from pathlib import Path

from lsprotocol import types
from pygls.uris import to_fs_path

from kopt_daemon.core.errors import InputError, UnavailableError
from kopt_daemon.core.outcome import Outcome, ShapeComparison, Timing
from kopt_daemon.core.program import Fusion, ProgramCommands, ProgramKernel, ProgramReport
from kopt_daemon.diagnosis.diagnose import diagnose
from kopt_daemon.program import measuring, optimizing
from kopt_daemon.service.protocol import StoredDiagnosis
from kopt_lsp.program_state import AppliedPatch
from tests.lsp.editor import running_editor
from tests.lsp.scripted import GPU
from tests.program.made import RUN, make_project, reply
from tests.recordings.ncu import recorded


async def test_from_measure_to_apply_across_a_restart(tmp_path, home):
    folder = tmp_path / "app"
    env = make_project(folder)
    reply(env, "scale", "takes 150")
    reply(env, "shift", "takes 100", threads=64)
    text = (folder / "kernels.cu").read_text()

    def program(name):
        return types.Command("", f"kopt.{name}", arguments=["", "(program)"])

    async with running_editor(folder, home, env=env, measure="off") as editor:
        buffer = editor.open("kernels.cu", text)
        await editor.run(program("profile"))
        await editor.message("Put `[program]`")
        (folder / "kopt.toml").write_text(f'[program]\nrun = {list(RUN)}\nbuild = "make"')
        await editor.run(program("profile"))
        await editor.message("scale takes 60% of the program's GPU time")
        await buffer.lens("30% of GPU time")

        editor.answer = None
        await editor.run(program("optimize"))
        await editor.run(program("optimize"))
        await editor.message("still optimizing the program")
        await editor.run(program("cancel"))
        await editor.until(lambda: len(editor.progress_of("end")) == len(editor.progress_of("begin")))
        await editor.run(program("optimize"))
        [question] = await editor.until(lambda: editor.questions)
        assert "2.86× faster, as measured" in question.message and not editor.edits

    async with running_editor(folder, home, env=env, measure="off") as editor:
        buffer = editor.open("kernels.cu", text)
        await buffer.lens("60% of GPU time")
        buffer.type(text.replace("+ 1.0f", "+ 2.0f"))
        await editor.run(program("reviewOffer"))
        await editor.message("The program's patch is held")
        buffer.type(f"{text}// typed since\n")
        await editor.run(program("reviewOffer"))
        await editor.until(lambda: editor.edits)
        assert len(editor.edits) == 1 and all(each in buffer.text for each in ("takes 150", ", 64>>>", "typed since"))
    assert (folder / "kernels.cu").read_text() == text


async def test_a_program_that_waits_for_manual_replies_gives_no_verdict(tmp_path, home):
    env = make_project(folder := tmp_path / "app")
    (folder / "kopt.toml").write_text(f'[program]\nrun = {list(RUN)}\nbuild = "make"')
    async with running_editor(folder, home, env=env, measure="off", llm=f"manual:{tmp_path}/chat") as editor:
        await editor.run(types.Command("", "kopt.optimize", arguments=["", "(program)"]))
        assert (await editor.message("shift.r1.p1.reply.md")).endswith("choose Optimize My Program again.")
        view = await editor.client.protocol.send_request_async("kopt/program", {})
        assert view.status.startswith("The search waits for replies.")
        assert not [each for each in editor.messages if "kopt resume" in each or "No edit" in each]
        assert not [row for row in view.kernels if "same" in row.summary or "kopt resume" in row.reason]


async def test_a_slow_step_of_the_program_shows_its_age_and_a_long_failure_fits(session, tmp_path, monkeypatch):
    fails = asyncio.Event()

    async def profile_program(job):
        job.say("Building")
        await fails.wait()
        raise InputError("`make` failed. Its last output:" + "\n  a line of the compiler's" * 20)

    monkeypatch.setattr(measuring, "profile_program", profile_program)
    (tmp_path / "kopt.toml").write_text('[program]\nrun = "./app"')
    await session.open_in_extension()
    await session.run("kopt.profile", "(program)")
    session.server.program.step_started -= 46
    assert (await session.ask("kopt/program"))["status"] == "Measuring · Building (45 s)"
    fails.set()
    await session.settle()
    assert session.messages == [(await session.ask("kopt/program"))["status"]] and len(session.messages[0]) < 300
    await session.press("Show Output")
    assert Path(to_fs_path(session.sent("window/showDocument")[-1]["uri"])).read_text().count("a line") == 20


async def test_a_missing_gpu_is_not_blamed_on_the_programs_commands(session, tmp_path, monkeypatch):
    async def profile_program(_job):
        raise UnavailableError("No NVIDIA GPU was found.")

    monkeypatch.setattr(measuring, "profile_program", profile_program)
    (tmp_path / "kopt.toml").write_text('[program]\nrun = "./app"')
    await session.open_in_extension()
    await session.run("kopt.profile", "(program)")
    assert [each["message"] for each in session.sent("window/showMessage")] == ["No NVIDIA GPU was found."]


async def test_each_edit_of_the_patch_is_profiled_beside_its_original(session, tmp_path, monkeypatch):
    """The counters are recorded ones of two transposes."""
    before, after = (Timing(shape={"n": 8}, median_us=us, interval_us=(us, us), samples=9) for us in (2, 1))
    row = ShapeComparison(shape={"n": 8}, original=before, candidate=after, speedup=2, interval=(2, 2))

    async def profile(request, _on_event):
        await session.daemon.gpu_free.wait()
        name = "transpose_tiled" if "x[0]" in request.source.text else "transpose"
        return StoredDiagnosis(diagnosis=diagnose(recorded(name, "h100")))

    async def optimize_program(job, _options):
        edited = ProgramKernel(name="a", share=1, total_us=2, launches=1, verdict="faster", run_id="run0")
        report = ProgramReport(commands=ProgramCommands(folder=str(tmp_path), run=("./app",)), kernels=(edited,))
        return search.record.run.model_copy(update={"run_id": "whole", "program": report})

    async def shown():
        await session.settle()
        return (await session.ask("kopt/panel", uri="", kernel="(program)"))["html"], session.sent("kopt/changed")[-1]

    session.daemon._diagnose = profile
    monkeypatch.setattr(optimizing, "optimize_program", optimize_program)
    (tmp_path / "kopt.toml").write_text('[program]\nrun = "./app"')
    await session.open_in_extension(measure="profile", llm="none")
    await session.run("kopt.optimize", "a")
    (search,) = session.daemon.searches
    search.offer(Outcome(verdict="faster", reason="", speedup=2, shapes=(row,), device=GPU))
    search.finish()
    await session.settle()

    for ending in ("cancelled", "done"):
        session.daemon.gpu_free.clear()
        await session.run("kopt.optimize", "(program)")
        page, status = await shown()
        assert "a: Why it is faster <small>predicted" in page
        assert status["jobs"][-1]["text"] == "Profiling a before and after"
        if ending == "cancelled":
            await session.run("kopt.cancel", "(program)")
        session.daemon.gpu_free.set()
        page, status = await shown()
        assert ("Sectors a global store" in page, "Profiling a" in page) == (ending == "done", False)
        assert ("memory-bound" in (await session.ask("kopt/program"))["kernels"][0]["summary"]) == (ending == "done")
        assert "(program)" not in [job["kernel"] for job in status["jobs"]]


async def test_fused_kernels_are_reviewed_once_and_every_fusion_is_named(session, tmp_path, monkeypatch):
    async def optimize_program(_job, _options):
        kernels = [
            ProgramKernel(name=n, share=0.5, total_us=2, launches=1, verdict="faster", run_id="run0") for n in "ab"
        ]
        fusions = [
            Fusion(kind="fusion", name="a + b", file="k.cu", line=3, verdict="faster", speedup=2, run_id="run0"),
            Fusion(kind="memset", name="the memset of y", file="k.cu", line=9, reason="It gains nothing."),
        ]
        commands = ProgramCommands(folder=str(tmp_path), run=("./app",))
        report = ProgramReport(commands=commands, kernels=kernels, fusions=fusions)
        return search.record.run.model_copy(update={"run_id": "whole", "program": report})

    monkeypatch.setattr(optimizing, "optimize_program", optimize_program)
    (tmp_path / "kopt.toml").write_text('[program]\nrun = "./app"')
    await session.open_in_extension(measure="off", llm="none")
    await session.run("kopt.optimize", "a")
    (search,) = session.daemon.searches
    search.offer()
    search.finish()
    await session.settle()
    await session.run("kopt.optimize", "(program)")
    page = (await session.ask("kopt/panel", uri="", kernel="(program)"))["html"]
    assert page.count("a + b: Why it can be trusted") == 1
    assert "Fusing a + b at k.cu:3: 2.00× faster" in page
    assert "Removing the memset of y at k.cu:9: It gains nothing." in page


async def test_a_share_is_marked_as_old_once_the_patch_is_applied(session):
    async def shares():
        lenses = await session.ask("textDocument/codeLens", textDocument={"uri": session.uri})
        return [each["command"]["title"] for each in lenses if "GPU time" in each["command"]["title"]]

    await session.open_in_extension()
    row = ProgramKernel(name="a", share=0.6, total_us=2, launches=1, file=str(session.path))
    session.server.program.report = ProgramReport(commands=ProgramCommands(folder="/", run=("a",)), kernels=(row,))
    assert await shares() == ["60% of GPU time"]
    session.server.program.applied = AppliedPatch(run=None, originals=[])
    assert await shares() == ["was 60% of GPU time"]
