"""The program's job through the language server, in a client that is not the extension."""

import asyncio
from pathlib import Path

from lsprotocol import types
from pygls.uris import to_fs_path

from kopt_daemon.core.errors import InputError
from kopt_daemon.program import measuring
from tests.lsp.editor import running_editor
from tests.program.made import RUN, make_project, reply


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
