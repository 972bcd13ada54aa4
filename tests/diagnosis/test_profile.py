"""The two ncu runs, against a stand-in for ncu that prints real recordings. The compiler and nvdisasm are real."""

import os
from pathlib import Path

import pytest

from benchmarks.diagnosis import try_example
from benchmarks.harness import EXAMPLES, open_device, table
from kopt_daemon.core.cache import trim_cache
from kopt_daemon.core.outcome import Timing
from kopt_daemon.core.source import Project, Source
from kopt_daemon.diagnosis import metrics
from kopt_daemon.diagnosis.diagnose import predict
from kopt_daemon.diagnosis.profile import profile
from kopt_daemon.source.declarations.kernels import find_kernels
from kopt_daemon.toolchain import ncu, sass
from kopt_daemon.workload.binding import bind
from kopt_daemon.workload.prepare import prepare
from tests.recordings.ncu import raw_page, recorded, source_page

TEXT = (EXAMPLES / "transpose.cu").read_text()
SHAPE = {"rows": 8192, "cols": 8192}
DENIED = "==ERROR== ERR_NVGPUCTRPERM - The user does not have permission to access NVIDIA GPU Performance Counters"
STAND_IN = """#!/bin/sh
here=$(dirname "$0")
echo "$LC_ALL $(ls -A | wc -l) $*" >> "$here/calls"
while [ $# -gt 0 ]; do
    case $1 in --page) cat "$here/$2";; --export) : > "$2";; esac
    shift
done
"""


@pytest.fixture
def tool(monkeypatch, tmp_path):
    """The stand-in's folder: what it prints for each page, and the calls that it got."""
    folder = tmp_path / "bin"
    folder.mkdir()
    (folder / "ncu").write_text(STAND_IN)
    (folder / "ncu").chmod(0o755)
    (folder / "raw").write_text(raw_page("h200", "transpose"))
    (folder / "source").write_text(source_page("h200", "transpose"))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("KOPT_HOME", str(tmp_path / "home"))
    return folder


def collections(tool):
    return [call for call in (tool / "calls").read_text().splitlines() if "--import " not in call]


async def run(text=TEXT, shape=SHAPE, gpu="one"):
    """Every diagnosis, the last being the final one. The file does not exist on disk."""
    source, evidence = Source(path="/gone/transpose.cu", text=text), recorded("transpose")
    prepared = prepare(source, find_kernels(source)[0], Project(), "sm_90")
    launch, facts = bind(prepared.builds[0], shape), evidence.facts.model_copy(update={"uuid": gpu})
    timing = Timing(shape=shape, median_us=evidence.median_us, interval_us=(0, 0), samples=1)
    published = []
    predicted = predict(prepared, launch, facts)
    final = await profile(["target"], prepared, launch, timing, facts, evidence.ceilings, predicted, published.append)
    return [*published, final]


def findings(diagnosis):
    return [(each.code, each.line, each.basis) for each in diagnosis.findings]


async def test_the_class_comes_first_and_the_lines_replace_the_predictions(tool):
    early, final = await run()
    assert (early.label, early.complete, final.label, final.complete) == ("L2-bound", False, "L2-bound", True)
    assert findings(early) == [("uncoalesced-access", 7, "predicted")]
    assert findings(final) == [("uncoalesced-access", 7, "measured")]
    assert final.findings[0].message == (
        "This store touches 32 sectors a request where 4 would do: neighbouring threads are `rows` elements apart."
    )
    assert Path(final.report_path).exists()
    assert final.note is None


async def test_ncu_leaves_the_clocks_alone_and_sees_only_the_target(tool):
    await run()
    first, second = collections(tool)
    for call in (first, second):
        assert call.startswith("C 0 ")
        assert call.endswith(" target")
        assert all(part in call for part in ("--clock-control none", "--profile-from-start off", "--print-units base"))
    assert ("SourceCounters" in first, "SourceCounters" in second, metrics.L2_HITS in second) == (False, True, True)


async def test_an_edit_that_moves_lines_reuses_the_counters(tool):
    await run()
    (final,) = await run("// Two new\n// lines.\n" + TEXT)
    assert findings(final) == [("uncoalesced-access", 9, "measured")]
    assert len(collections(tool)) == 2


@pytest.mark.parametrize(
    "change", [{"text": TEXT.replace("= in[", "= -in[")}, {"shape": {"rows": 8192, "cols": 4096}}, {"gpu": "other"}]
)
async def test_other_code_or_launch_or_gpu_is_profiled_again(tool, change):
    await run()
    await run(**change)
    assert len(collections(tool)) == 4


async def test_a_torn_cache_entry_is_a_miss(tool):
    report = Path((await run())[-1].report_path)
    report.with_suffix(".json").write_text('{"metrics": {')
    assert len(await run()) == 2


async def test_the_cache_forgets_its_oldest_profile(tool, monkeypatch):
    monkeypatch.setenv("KOPT_CACHE_MB", "0")
    oldest = Path((await run())[-1].report_path)
    for file in oldest.parent.iterdir():
        os.utime(file, (0, 0))
    newest = Path((await run(gpu="other"))[-1].report_path)
    trim_cache()
    assert set(oldest.parent.iterdir()) == {newest, newest.with_suffix(".json")}


@pytest.mark.parametrize(
    ("output", "note"),
    [
        (DENIED, "NVreg_RestrictProfilingToAdminUsers=0"),
        ("==ERROR== Failed to initialize the profiler: LibraryNotLoaded.", "does not expose GPU counters"),
        ("out of memory\n==ERROR== The application returned an error code (70).", "no counters: out of memory."),
        (None, "ncu) was not found"),
    ],
)
async def test_without_counters_the_rest_remains_with_one_note(tool, monkeypatch, output, note):
    if output is None:
        monkeypatch.setattr(ncu, "find_tool", lambda name: None)
    (tool / "raw").write_text(output or "")
    (final,) = await run()
    assert note in final.note
    assert (final.bound, final.occupancy, final.report_path, final.complete) == (None, 1.0, None, True)
    assert final.headroom.bytes_moved == 2 * 4 * 8192**2
    assert findings(final) == [("uncoalesced-access", 7, "predicted")]


async def test_a_failed_second_run_keeps_the_first_and_is_tried_again(tool):
    (tool / "source").write_text("==ERROR== LaunchFailed")
    final = (await run())[-1]
    assert (final.label, "LaunchFailed" in final.note) == ("L2-bound", True)
    await run()
    assert len(collections(tool)) == 4


async def test_counters_with_gaps_are_explained_and_not_kept(tool):
    whole = (tool / "raw").read_text()
    (tool / "raw").write_text(whole.replace(metrics.SM, "lost"))
    assert "shares the GPU" in (await run())[-1].note
    (tool / "raw").write_text(whole)
    assert (await run())[-1].note is None
    assert len(collections(tool)) == 4


async def test_without_nvdisasm_findings_stand_on_the_kernel(tool, monkeypatch):
    monkeypatch.setattr(sass, "find_tool", lambda name: None)
    final = (await run())[-1]
    assert (findings(final), final.line_shares) == ([("uncoalesced-access", 3, "measured")], {})
    assert "nvdisasm" in final.note


@pytest.mark.gpu
@pytest.mark.counters
@pytest.mark.parametrize("kernel", ["transpose_tiled.cu", "histogram.cu", "scale.cu"])
async def test_the_real_ncu_gives_the_expected_diagnosis(kernel):
    async with open_device("0") as executor:
        as_expected, _ = await try_example(executor, next(r for r in table(EXAMPLES) if r["kernel"] == kernel), False)
    assert as_expected
