"""CUDA in a Python file's strings, and silence on all other Python."""

from tests.embedded import MODEL, line_with
from tests.lsp.editor import running_editor
from tests.lsp.test_optimize import searching_editor


async def test_diagnostics_lens_hover_and_quick_fix_are_on_the_python_lines(tmp_path, home):
    async with running_editor(tmp_path, home, device="cpu") as editor:
        plain = editor.open("plain.py", "import torch\n")
        plain.type("import torch\ndef broken(\n")
        plain.save()
        assert not await plain.lenses() and not await plain.actions("torch") and not await plain.hover("torch")
        plain.close()
        buffer = editor.open("model.py", MODEL)
        conflict = await buffer.diagnostic("bank-conflict")
        assert conflict.range.start.line + 1 == line_with("= tile[threadIdx.x]")
        assert sorted(buffer.under(d.range) for d in buffer.diagnostics if d.code == "not-timed") == ["add_one", "flip"]
        assert "registers" in (await buffer.hover("flip(")).contents.value
        assert (await buffer.lenses())["Optimize"].arguments[1] == "flip"

        buffer.type("import os\n" + MODEL)
        (fix,) = (action for action in await buffer.actions("= tile[threadIdx.x]") if action.edit)
        buffer.edit(fix.edit.document_changes[0].edits)
        assert buffer.text == "import os\n" + MODEL.replace("[TILE][TILE]", "[TILE][TILE + 1]")

        buffer.type(MODEL.replace("TILE = 32", "TILE = best_tile()").replace("+= 1.0f", "+= one"))
        assert buffer.under((await buffer.diagnostic("not-read")).range) == "TILE = best_tile()"
        assert (await buffer.diagnostic(containing='"one" is undefined')).range.start.line + 1 == line_with("+= 1.0f")
        assert list(editor.published) == [buffer.uri] and not editor.messages


async def test_optimize_lands_in_the_string_after_the_user_typed_python(tmp_path, home):
    async with searching_editor(tmp_path, home) as editor:
        text = MODEL.replace('add_source = """', 'add_source = f"""').replace("int n) {\n", "int n) {{\n")
        text = text.replace("1.0f;\n}", "1.0f;\n}}").replace("x) { add", "x) {{ add").replace("()); }\n", "()); }}\n")
        buffer = editor.open("model.py", text)
        await buffer.act("add_one(", "Optimize this kernel")
        await editor.until(lambda: editor.prompts)
        buffer.type("import os\n" + text)
        body = "int i = blockIdx.x * TILE + threadIdx.x;\n    if (i < n) { x[i] -= -1.0f; }"
        editor.reply.set_result(
            f"METHOD: subtract\n\n```cuda\n__global__ void add_one(float* x, int n) {{\n    {body}\n}}\n```"
        )
        await editor.until(lambda: editor.edits)
        assert buffer.text == "import os\n" + text.replace("x[i] += 1.0f;", "{{ x[i] -= -1.0f; }}")
