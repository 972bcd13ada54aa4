"""The main job on a real GPU: open, see latency and bottleneck, optimize, apply, and be faster."""

import json
import re
import subprocess

import pytest

from tests.lsp.editor import ROOT, example, kopt, running_editor

pytestmark = pytest.mark.gpu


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
