"""The main jobs on a real GPU, for a kernel and for a program: measure, optimize, apply, and be faster."""

import asyncio
import json
import re
import shutil
import subprocess

import pytest
from lsprotocol import types

from tests.lsp.editor import ROOT, example, kopt, running_editor

pytestmark = [pytest.mark.gpu, pytest.mark.counters]


@pytest.fixture
def home(tmp_path):
    """Each run starts with nothing remembered."""
    yield tmp_path / "home"
    kopt(tmp_path / "home", "daemon", "stop")


@pytest.mark.parametrize("llm", ["none", f"replay:{ROOT}/tests/recordings/replies/examples"], ids=["search", "model"])
async def test_an_editor_makes_the_transpose_three_times_faster(tmp_path, home, llm):
    async with running_editor(tmp_path, home, llm=llm) as editor:
        buffer = editor.open("transpose.cu", example("transpose.cu"))
        assert re.match(r"[\d.]+ [µm]s", (await buffer.diagnostic("latency", patience=60)).message)
        await buffer.diagnostic("latency", containing="-bound", patience=60)
        assert any(re.match(r"[\d.]+ [µm]s · .*-bound · .*rows=", title) for title in await buffer.lenses())

        await buffer.act("transpose(", "Optimize this kernel")
        await editor.until(lambda: editor.progress_of("end"))
        await editor.until(lambda: editor.edits, patience=20)
        await buffer.diagnostic("latency", containing="-bound", patience=60)
        hover = (await buffer.hover("transpose(")).contents.value
        assert "\nv1  " in hover and "× faster" in hover
        print(editor.questions[0].message, hover, sep="\n")

    assert buffer.path.read_text() == example("transpose.cu")
    edited = tmp_path / "edited.cu"
    edited.write_text(buffer.text)
    subprocess.run(["nvcc", "-c", edited, "-o", tmp_path / "edited.o"], check=True)
    result = json.loads(kopt(home, "compare", buffer.path, edited, "--shapes", "rows=8192,cols=8192", "--json").stdout)
    print(result["verdict"], result["speedup"])
    assert result["verdict"] == "faster"
    assert result["speedup"] >= 3

    if llm != "none":
        run_id = json.loads(kopt(home, "list", "--json").stdout)["runs"][0]["run_id"]
        versions = json.loads(kopt(home, "show", run_id, "--json").stdout)["versions"]
        assert any(version["author"] == "model" and version["outcome"]["speedup"] for version in versions)


async def program_job(editor, name):
    """Runs the job to its end, so that one that fails does not use up the patience, and returns the program's view."""
    await editor.run(types.Command("", f"kopt.{name}", arguments=["", "(program)"]))
    async with asyncio.timeout(480):
        while (view := await editor.client.protocol.send_request_async("kopt/program", {})).running:
            await asyncio.sleep(0.5)
    print(view, editor.messages, sep="\n")
    return view


async def test_a_program_from_measure_to_apply(tmp_path, home):
    folder = shutil.copytree(ROOT / "tests/lsp/transposer", tmp_path / "app")
    text, run = (folder / "app.cu").read_text(), "./app 4096 4096"
    (folder / "kopt.toml").write_text(f'[program]\nrun = "{run}"\nbuild = "make"\ncheck = "{run}"\n')

    async with running_editor(folder, home, env={"KOPT_MAX_SECONDS": "40"}, llm="none", measure="off") as editor:
        buffer = editor.open("app.cu", text)
        view = await program_job(editor, "profile")
        assert [row.name for row in view.kernels] == ["transpose", "twice"], view.status
        shares = [row.summary.split(" · ")[0] for row in view.kernels]
        hottest = view.kernels[0]
        assert int(shares[0].removesuffix("%")) > 60
        assert {f"{share} of GPU time" for share in shares} <= (await buffer.lenses()).keys()

        view = await program_job(editor, "optimize")
        assert "faster" in view.kernels[0].summary, view.status
        assert re.fullmatch(r"GPU time: .* → .* \(measured\)", view.times[0])
        await editor.until(lambda: editor.edits)
        [question] = editor.questions
        assert re.search(r"[\d.]+× faster, as measured", question.message)
        assert len(editor.edits) == 1 and buffer.text != text
        print(buffer.text)
        ask, whole = editor.client.protocol.send_request_async, {"uri": "", "kernel": "(program)"}
        async with asyncio.timeout(30):
            while "transpose: Why it is faster" not in (await ask("kopt/panel", whole)).html:
                await asyncio.sleep(0.2)

    assert buffer.path.read_text() == text and not (folder / "app").exists()
    buffer.path.write_text(buffer.text)
    subprocess.run(["make"], cwd=folder, check=True)
    assert subprocess.run(run.split(), cwd=folder, capture_output=True, text=True, check=True).stdout == "PASS\n"
    assert "-bound" in hottest.summary, hottest.reason
