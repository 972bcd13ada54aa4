"""The copy, the flags that a build shows, the choice among namesakes, and the comparison of outputs."""

import shutil
import subprocess
from collections import Counter
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from kopt_daemon.core.errors import LimitError
from kopt_daemon.core.source import Project
from kopt_daemon.program import scratch
from kopt_daemon.program.build_flags import NvccLog, with_flags
from kopt_daemon.program.builds import TimedRun
from kopt_daemon.program.outputs import difference
from kopt_daemon.program.proof import Edit, Proof, _times
from kopt_daemon.program.ranking import rank
from kopt_daemon.program.scratch import ScratchCopy
from kopt_daemon.source.preprocessing.flags import flags_for
from kopt_daemon.toolchain.process import find_tool
from kopt_daemon.workload.capture.store import Capture, CapturedKernel

HEAD = "Kernel  Avg(ms)  BW(GB/s)  Errors\n------\n"
KERNEL = "__global__ void k(float* x) { *x = 1; }\n"


def written(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def copied(root):
    copy = ScratchCopy(root, root.parent / "scratch" / "one")
    copy.fill(root)
    return copy


async def test_a_build_that_knows_the_projects_path_stays_in_the_copy(tmp_path):
    root = tmp_path / "my app"
    recipe = f"out: ; cat '{root}/link' ../data '{root}2/other' > '{root}/out'\n"
    written(tmp_path, {"data": "b", "my app2/other": "c", "my app/k.cu": "a", "my app/Makefile": recipe})
    (root / "link").symlink_to(root / "k.cu")
    copy = copied(root)
    copy.write({str(root / "k.cu"): "A"})
    assert (await copy.run(["make", "-C", str(root)], str(root), 60)).failure is None
    assert (copy.top / "out").read_text() == "Abc"
    assert (
        sorted(each.name for each in root.iterdir()) == ["Makefile", "k.cu", "link"]
        and (root / "k.cu").read_text() == "a"
    )


def test_what_is_only_linked_is_never_written(tmp_path):
    root = written(
        tmp_path / "app", {"venv/pyvenv.cfg": "", "venv/k.cu": KERNEL, "../lib/k.cu": KERNEL, "k.cu": KERNEL}
    )
    (root / "lib").symlink_to("../lib")
    copy = copied(root)
    assert [copy.holds(str(root / name)) for name in ("k.cu", "venv/k.cu", "lib/k.cu")] == [True, False, False]


def test_too_large_a_project_is_refused_before_any_copying(tmp_path, monkeypatch):
    monkeypatch.setattr(scratch, "MOST_FILES", 2)
    with pytest.raises(LimitError, match="too much to copy"):
        copied(written(tmp_path / "app", dict.fromkeys("abc", "")))
    assert not (tmp_path / "scratch").exists()


@pytest.mark.skipif(find_tool("nvcc") is None, reason="needs nvcc")
async def test_flags_are_learned_from_nvcc_itself_however_it_is_called(tmp_path):
    root = written(tmp_path / "app", {"src/a.cu": '#include "k.cuh"', "inc/k.cuh": KERNEL, "unused.cu": KERNEL})
    (root / "made").mkdir()
    copy, log = copied(root), NvccLog(tmp_path)
    line = (
        f"touch made/config.h && cd src && {find_tool('nvcc')} -M -I../inc -I../made '-DPAIR=1\\,2' -arch=sm_90a a.cu"
    )
    assert (await copy.run(["sh", "-c", line], str(root), 120, log.variables)).failure is None
    learned = log.flags_by_file(copy, Project())
    assert set(learned) == {f"{root}/src/a.cu", f"{root}/inc/k.cuh"}
    flags = flags_for(f"{root}/inc/k.cuh", with_flags(Project(), learned[f"{root}/inc/k.cuh"]))
    assert (flags.defines, flags.architectures) == (("PAIR=1,2",), ("sm_90a",))
    assert flags.include_folders == (f"{root}/inc", f"{root}/made", f"{copy.top}/made")


@pytest.mark.skipif(shutil.which("cmake") is None, reason="needs CMake")
async def test_a_configured_cmake_build_compiles_the_copys_sources(tmp_path):
    files = {"CMakeLists.txt": "project(a C)\nadd_executable(a a.c)", "a.c": "int main() { return 1; }"}
    root = written(tmp_path / "app", files)
    subprocess.run("cmake -B build && cmake --build build", shell=True, cwd=root, check=True, capture_output=True)
    copy = copied(root)
    copy.write({str(root / "a.c"): "int main() { return 0; }"})
    assert (await copy.run(["sh", "-c", "cmake --build build && build/a"], str(root), 120)).failure is None
    assert subprocess.run(root / "build/a", check=False).returncode == 1


@pytest.mark.parametrize(
    ("program", "other", "file"),
    [
        ("./app", KERNEL.replace("float", "double"), "a.cu"),
        ("./traingpt", KERNEL, "dev/train_gpt.cu"),
        ("./app", KERNEL, None),
    ],
)
def test_namesakes_are_told_apart_or_not_guessed(tmp_path, program, other, file):
    written(tmp_path, {"a.cu": KERNEL, "dev/train_gpt.cu": other})
    kernels = [CapturedKernel(symbol="_Z1kPf", nanoseconds=1)]
    capture = Capture(command=[program], folder=str(tmp_path), projects=[], started=0, kernels=kernels)
    [(row, _, _)] = rank(capture, lambda _folder: Project())
    assert row.file == (file and str(tmp_path / file))
    assert ("could be its source" in row.reason) == (file is None)


@pytest.mark.parametrize(
    ("first", "second", "patched", "differs"),
    [
        ("took 0.1 ms", "took 0.1 ms", "took 0.02 ms", False),
        ("|  12.5 | 7 |", "|  12.9 | 7 |", "| 1.5 | 7 |", False),
        ("sum 1234.567 error 1.2e-7", "sum 1234.567 error 1.2e-7", "sum 1234.571 error 4e-7", False),
        ("loss 0.123", "loss 0.123", "loss 0.124", False),
        ("Total time (s): 0.5, 12 GB/s", "Total time (s): 0.5, 12 GB/s", "Total time (s): 0.2, 30 GB/s", False),
        ("step 10 loss 2.31 (12.1 ms)", "step 10 loss 2.31 (12.4 ms)", "step 10 loss 97.5 (3.0 ms)", True),
        ("timestep 100: energy 1.2345", "timestep 100: energy 1.2345", "timestep 100: energy 9999.0", True),
        ("Runtime check: 0 errors", "Runtime check: 0 errors", "Runtime check: 512 errors", True),
        ("mass 1e+06", "mass 1e+06", "mass 2e+06", True),
        ("accuracy 0.9", "accuracy 0.9", "accuracy 0.8", True),
        ("flux 3.2e-07", "flux 3.2e-07", "flux -9.1e-06", True),
        ("made cache\nsum 42", "sum 42", "sum 666", True),
        ("try 1\ndone", "try 1\ntry 2\ndone", "try 1\ntry 2\ntry 3\ndone", False),
        ("loss 0.12", "loss 0.12", "loss 0.15", True),
        ("loss 0.12", "loss 0.12", "loss nan", True),
        ("1000000 items", "1000000 items", "1000001 items", True),
        ("PASS in 3 ms", "PASS in 4 ms", "FAIL in 1 ms", True),
        ("done", "done", "mismatch at 3\ndone", True),
        ("try 1\ndone", "try 1\ntry 2\ndone", "try 1\nfailed", True),
        (b"digest", b"digest", b"another", True),
        (b"digest", b"varies", b"another", True),
        ("sum 1000.001", "sum 1000.002", "sum 1000.004", False),
        ("sum 1000.001", "sum 1000.002", "sum 0.0", True),
        ("max error 1e-4", "max error 2e-4", "max error 0.5", True),
        ("wind 5.0 m/s", "wind 5.0 m/s", "wind 900.0 m/s", True),
        ("Energy at final time: 5.0", "Energy at final time: 5.0", "Energy at final time: 900.0", True),
        ("loss 0.512", "loss 0.519", "loss 87.3", True),
        ("t_hit = 3.20 s", "t_hit = 3.20 s", "t_hit = 9.99 s", True),
        ("done in 3 ms", "done in 3 ms", "done in 1 ms", False),
        ("time: 5.001", "time: 5.002", "time: 1.0", False),
        (f"{HEAD}a  0.061  1661.3  7", f"{HEAD}a  0.061  1660.9  7", f"{HEAD}a  0.030  3301.0  7", False),
        (f"{HEAD}a  0.061  1661.3  7", f"{HEAD}a  0.061  1660.9  7", f"{HEAD}a  0.030  3301.0  8", True),
        ("t (s),x\n1.00,2.5", "t (s),x\n1.00,2.5", "t (s),x\n3.00,2.5", True),
        ("1000.1 items/s", "1000.2 items/s", "3000.0 items/s", False),
    ],
)
def test_outputs_may_differ_only_in_timings_rounding_and_what_varies_anyway(first, second, patched, differs):
    assert bool(difference({"out": first}, {"out": second}, {"out": patched})) == differs


def test_an_output_file_must_be_written_and_a_cache_need_not():
    assert difference({"out": "", "cache": ""}, {"out": ""}, {"out": ""}) is None
    assert difference({"out": ""}, {"out": ""}, {}) == "it does not write out"


def test_noise_in_a_kernel_with_no_edit_is_no_gain():
    def run(edited, other):
        return TimedRun(1.0, Counter(edited=edited, other=other), frozenset())

    edit = Edit(None, None, ["edited"])
    noisy = [(run(100, 900), run(50, 100)), (run(100, 100), run(50, 101)), (run(100, 800), run(50, 100))]
    before, after = _times(noisy, {edit: [2, 2, 2]})
    assert before.gpu_us - after.gpu_us == 50
    before, after = _times([(run(100, 100), run(50, 200))] * 3, {edit: [2, 2, 2]})
    assert (before.gpu_us, after.gpu_us) == (200, 250)


@pytest.mark.parametrize(("walls", "rounds"), [([1.0] * 7, 3), ([2.0, 2.0, 2.0, 1.0, 2.0], 4), ([2.0] * 7, 7)])
async def test_a_loss_on_the_clock_is_believed_only_after_every_round(walls, rounds):
    original = AsyncMock(return_value=TimedRun(1.0, Counter(edited=100), frozenset()))
    patched = AsyncMock(side_effect=[TimedRun(each, Counter(edited=50), frozenset()) for each in walls])
    builds = SimpleNamespace(took={"run": 0.1}, time_original=original, time_patched=patched)
    assert len(await Proof(builds, None, 0.02, print, None)._alternate([Edit(None, None, ["edited"])])) == rounds
