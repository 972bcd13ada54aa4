"""Opening and typing, against the real server and daemon on the CPU device."""

import json
import os
import signal

import pytest
from lsprotocol import types

from tests.lsp.editor import example, kopt, running_editor
from tests.support import needs_no_gpu

TRANSPOSE = example("transpose.cu")
STORE = "out[col * rows + row] = in[row * cols + col];"
COALESCED = TRANSPOSE.replace("out[col * rows + row]", "out[row * cols + col]")


@pytest.fixture
async def editor(tmp_path, home):
    async with running_editor(tmp_path, home, device="cpu") as running:
        yield running


async def test_a_kernel_that_was_never_timed_has_a_diagnostic_a_lens_a_hover_and_the_action(editor):
    buffer = editor.open("a.cu", TRANSPOSE)
    summary = await buffer.diagnostic("not-timed")
    assert (summary.source, buffer.under(summary.range)) == ("kopt", "transpose")
    first, headline, *buttons = await buffer.lenses()
    assert headline.startswith("not timed · ") and headline.endswith(" registers · inferred launch")
    assert [first, *buttons] == ["Optimize", "Profile", "History"]
    assert "`out: f32[" in (await buffer.hover("transpose(")).contents.value
    assert await buffer.hover("blockIdx.x") is None
    assert [action.title for action in await buffer.actions("int row =")][:1] == ["Optimize this kernel"]
    assert not await buffer.actions("dim3 block")
    assert editor.messages == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"], ids=["lf", "crlf"])
async def test_positions_survive_emoji_form_feeds_and_line_ends(tmp_path, home, encoding, line_end):
    text = "\f// page\u2028one\n" + TRANSPOSE.replace("__global__", "/* 😀é\f */ __global__").replace(
        STORE, f"/*😀*/ {STORE}"
    )
    async with running_editor(tmp_path, home, encoding=encoding, device="cpu") as editor:
        buffer = editor.open("a.cu", text.replace("\n", line_end))
        assert buffer.under((await buffer.diagnostic("not-timed")).range) == "transpose"
        assert buffer.under((await buffer.diagnostic("uncoalesced-access")).range) == f"/*😀*/ {STORE}"
        assert buffer.under((await buffer.hover("transpose(")).range) == "transpose"


async def test_predictions_follow_unsaved_typing(editor):
    buffer = editor.open("a.cu", TRANSPOSE)
    assert "(predicted)" in (await buffer.diagnostic("uncoalesced-access")).message
    assert "predicted" in (await buffer.hover(STORE)).contents.value
    buffer.type("// two\n// lines\n" + TRANSPOSE)
    assert buffer.under((await buffer.diagnostic("uncoalesced-access")).range) == STORE
    buffer.type(COALESCED)
    await editor.until(lambda: [item.code for item in buffer.diagnostics] == ["not-timed"])
    assert buffer.path.read_text() == TRANSPOSE


async def test_a_compile_error_stands_once_on_its_line_and_spares_other_kernels(editor):
    buffer = editor.open("a.cu", TRANSPOSE.replace("int row =", "int rwo =") + example("scale.cu"))
    await buffer.diagnostic("not-timed", containing="inferred launch")
    await buffer.diagnostic("not-timed", containing="does not compile")
    (error,) = [item for item in buffer.diagnostics if '"row"' in item.message]
    assert error.severity == types.DiagnosticSeverity.Error
    assert buffer.under(error.range).startswith("if (row < rows")
    buffer.type(TRANSPOSE + example("scale.cu"))
    await buffer.diagnostic("uncoalesced-access")
    assert not [item for item in buffer.diagnostics if item.severity == types.DiagnosticSeverity.Error]


async def test_a_kernel_with_no_launch_gets_one_in_a_click(editor):
    buffer = editor.open("a.cu", TRANSPOSE[: TRANSPOSE.index("void launch")])
    await buffer.diagnostic("not-timed", containing="no usable launch")
    assert [each.code for each in buffer.diagnostics if "launch geometry?" in each.message] == ["no-launch"]
    assert list(await buffer.lenses())[:3] == ["Optimize", "Add annotation", "Measure my program"]
    await buffer.act("transpose(", "Optimize this kernel")
    hovers = [(await buffer.hover(word)).contents.value for word in ("transpose(", "__global__")]
    for text in (await editor.message("launch geometry?"), *hovers):
        assert "Measure my program records" in text and "kopt capture" not in text
    await editor.run(await buffer.lens("Add annotation"))
    await buffer.diagnostic("not-timed", containing="annotated launch")


async def test_measuring_the_program_is_offered_exactly_where_a_run_would_help(editor):
    text = """#include <cuda.h>
__global__ void sample(cudaTextureObject_t image, float* y) { y[threadIdx.x] = tex1Dfetch<float>(image, threadIdx.x); }
void run(cudaTextureObject_t image, float* y) { sample<<<1, 32>>>(image, y); }
"""
    buffer = editor.open("a.cu", text)
    said = [(await buffer.diagnostic("no-launch", containing="texture")).message]
    assert list(await buffer.lenses())[:2] == ["Optimize", "Measure my program"]
    await buffer.act("sample(", "Optimize this kernel")
    advice = [await editor.message("only a run shows")]
    advice += [(await buffer.hover(word)).contents.value for word in ("sample(", "__global__")]
    assert all("Measure my program records" in each for each in advice)
    assert not [each for each in said + advice if "kopt capture" in each or "Add annotation" in each]

    mapped = text.replace("cudaTextureObject_t", "const CUtensorMap")
    buffer.type(mapped.replace("tex1Dfetch<float>(image, threadIdx.x)", "1"))
    await buffer.diagnostic("no-launch", containing="tensor map")
    assert "Measure my program" not in await buffer.lenses()


async def test_saving_a_header_checks_its_users_again(editor):
    header = editor.open("step.cuh", "#define STEP 1\n")
    buffer = editor.open("a.cu", '#include "step.cuh"\n' + COALESCED.replace("= in[", "= STEP * in["))
    await buffer.diagnostic("not-timed", containing="inferred launch")
    header.type("#define STRIDE 1\n")
    header.save()
    await buffer.diagnostic(containing='"STEP"')


async def test_a_client_that_declares_no_versioned_edits_gets_plain_ones(tmp_path, home):
    async with running_editor(tmp_path, home, versioned=False) as editor:
        buffer = editor.open("a.cu", example("transpose_tiled.cu"))
        line = buffer.under((await buffer.diagnostic("bank-conflict")).range)
        fix = next(action for action in await buffer.actions(line) if action.kind == "quickfix")
        assert (fix.edit.document_changes, list(fix.edit.changes)) == (None, [buffer.uri])


async def test_a_quick_fix_applies_after_the_kernel_has_moved(editor):
    buffer = editor.open("a.cu", example("transpose_tiled.cu"))
    await buffer.diagnostic("bank-conflict")
    buffer.type("// é😀\n" + buffer.text)
    line = buffer.under((await buffer.diagnostic("bank-conflict")).range)
    fix = next(action for action in await buffer.actions(line) if action.kind == "quickfix")
    buffer.edit(fix.edit.document_changes[0].edits)
    await editor.until(lambda: [item.code for item in buffer.diagnostics] == ["not-timed"])
    assert "inferred launch" in buffer.diagnostics[0].message


async def test_a_finding_in_a_helper_has_its_quick_fix_once(editor):
    helper = "__device__ float third(float x) { return x * 0.33; }\n"
    kernel = "__global__ void NAME(float* x) { x[threadIdx.x] = third(x[threadIdx.x]); }\n"
    launches = "void run(float* x) { a<<<1, 32>>>(x); b<<<1, 32>>>(x); }\n"
    buffer = editor.open("a.cu", helper + kernel.replace("NAME", "a") + kernel.replace("NAME", "b") + launches)
    await editor.until(lambda: [item.code for item in buffer.diagnostics].count("not-timed") == 2)
    (fix,) = await buffer.actions("x * 0.33")
    buffer.edit(fix.edit.document_changes[0].edits)
    assert "x * 0.33f;" in buffer.text


async def test_annotations_complete_and_explain_themselves(editor):
    async def labels(needle):
        params = types.CompletionParams(buffer.identifier, buffer.position(needle))
        return [item.label for item in await editor.client.text_document_completion_async(params)]

    buffer = editor.open("a.cu", "// kopt: sh§\n// kopt: shapes ¶\n" + TRANSPOSE)
    assert {"shapes", "arg", "launch", "tune"} < set(await labels("§"))
    assert await labels("¶") == ["rows", "cols"]
    assert await labels("blockIdx.x") == []
    assert "shapes to time" in (await buffer.hover("shapes")).contents.value


async def test_a_change_of_kopt_toml_shows_at_once_and_runs_nothing(editor, tmp_path):
    file = tmp_path / "kopt.toml"
    buffer = editor.open("a.cu", TRANSPOSE)
    await buffer.diagnostic("not-timed")
    file.write_text(
        "[program]\nrun = 'touch ran'\nbuild = 'touch ran'\n[kernels.transpose]\nannotations = ['arg z[1]']"
    )
    changes = [types.FileEvent(file.as_uri(), types.FileChangeType.Created)]
    editor.client.workspace_did_change_watched_files(types.DidChangeWatchedFilesParams(changes))
    await buffer.diagnostic("annotation", "kopt.toml:5: `z` is not a parameter")
    assert not (tmp_path / "ran").exists()


async def test_closing_clears_the_diagnostics(editor):
    buffer = editor.open("a.cu", TRANSPOSE)
    await buffer.diagnostic()
    buffer.close()
    await editor.until(lambda: not editor.published[buffer.uri].diagnostics)
    assert await buffer.lenses() == {}


@needs_no_gpu
async def test_no_gpu_and_a_bad_option_are_each_said_once(tmp_path, home):
    async with running_editor(tmp_path, home, measure="all") as editor:
        for name in ("a.cu", "b.cu"):
            buffer = editor.open(name, TRANSPOSE)
            buffer.save()
            await buffer.diagnostic("uncoalesced-access")
        await editor.message("GPU")
    option, gpu = editor.messages
    assert "kopt.measure" in option and "'profile'" in option
    assert "kopt doctor" in gpu


async def test_typing_goes_on_after_the_daemon_is_killed(editor, home):
    buffer = editor.open("a.cu", COALESCED)
    await buffer.diagnostic("not-timed")
    os.kill(json.loads(kopt(home, "daemon", "status", "--json").stdout)["pid"], signal.SIGKILL)
    buffer.type(TRANSPOSE)
    await buffer.diagnostic("uncoalesced-access")


async def test_a_client_gets_only_the_forms_that_it_declared(tmp_path, home):
    declared = types.TextDocumentClientCapabilities(
        hover=types.HoverClientCapabilities(content_format=[types.MarkupKind.PlainText]),
        code_action=types.CodeActionClientCapabilities(),
    )
    async with running_editor(tmp_path, home, device="cpu", text_document=declared) as editor:
        buffer = editor.open("a.cu", TRANSPOSE)
        await buffer.diagnostic("not-timed")
        hover = (await buffer.hover("transpose(")).contents
        assert hover.kind == types.MarkupKind.PlainText and hover.value.startswith("transpose · not timed")
        action = (await buffer.actions("int row ="))[0]
        assert (action.title, action.command) == ("Optimize this kernel", "kopt.optimize")
