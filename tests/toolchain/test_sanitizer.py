from pathlib import Path

import pytest

from kopt_daemon.toolchain import sanitizer
from kopt_daemon.toolchain.process import ProcessResult
from kopt_daemon.toolchain.sanitizer import read_report, sanitize

RECORDINGS = Path(__file__).parents[1] / "recordings"
HEAD = "========= COMPUTE-SANITIZER\n"
CLEAN = "========= ERROR SUMMARY: 0 errors\n"


@pytest.mark.parametrize(
    ("tool", "detail"),
    [
        (
            "memcheck",
            "Invalid __global__ read of size 4 bytes at t.cu:8 by thread (224,0,0) in block (24,0,0) is out of bounds "
            "and is 128 bytes before the nearest allocation of size 4 bytes",
        ),
        ("racecheck", "Race reported between Write access at t.cu:13 and Read access at t.cu:15"),
        (
            "synccheck",
            "Barrier error detected. Invalid arguments. at sm_30_intrinsics.hpp:110 by thread (0,0,0) "
            "in block (0,0,0); called at profile_one.cu:12",
        ),
    ],
)
def test_a_recorded_fault_fails_with_its_line_whatever_the_exit_status(tool, detail):
    check = read_report(tool, ProcessResult(0, (RECORDINGS / f"{tool}.txt").read_text()))
    assert (check.name, check.status, check.detail) == (tool, "failed", detail)


@pytest.mark.parametrize(
    ("status", "output", "verdict", "detail"),
    [
        (0, HEAD + CLEAN, "passed", ""),
        (0, HEAD + "========= RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)\n", "passed", ""),
        (0, "", "not run", "printed nothing"),
        (1, HEAD + "Traceback\nMemoryError: no room\n" + CLEAN, "not run", "MemoryError: no room"),
        (
            9,
            HEAD + "========= Error: Device not supported. Please refer to the documentation\n"
            "========= ERROR SUMMARY: 1 error\n",
            "not run",
            "Device not supported",
        ),
        (9, HEAD + "========= Some new kind of fault\n========= ERROR SUMMARY: 1 error\n", "failed", "new kind"),
    ],
)
def test_only_the_tools_own_word_passes(status, output, verdict, detail):
    check = read_report("memcheck", ProcessResult(status, output))
    assert check.status == verdict
    assert detail in check.detail


async def test_a_missing_tool_is_not_run(monkeypatch):
    monkeypatch.setattr(sanitizer, "find_tool", lambda name: None)
    check = await sanitize("racecheck", ["true"], 60)
    assert (check.status, "install the CUDA toolkit" in check.detail) == ("not run", True)


async def test_a_tool_that_hangs_is_not_run(monkeypatch, tmp_path):
    tool = tmp_path / "bin" / "compute-sanitizer"
    tool.parent.mkdir()
    tool.write_text("#!/bin/sh\nsleep 600\n")
    tool.chmod(0o755)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    check = await sanitize("memcheck", ["true"], 0.2)
    assert (check.status, check.detail) == ("not run", "it did not finish in 0.2 s")
