"""A program is built against the recording runtime and run with no GPU, where its source leaves a plan open."""

import shutil
from pathlib import Path

import pytest

from benchmarks.harness import judge
from kopt_daemon.core.build import Program
from kopt_daemon.core.device import CPU
from kopt_daemon.core.outcome import GateOptions
from kopt_daemon.core.source import Project
from kopt_daemon.ptx.variables import read_only_parameters
from kopt_daemon.source.declarations.kernels import find_kernels
from kopt_daemon.source.preprocessing.flags import flags_for
from kopt_daemon.source.text.files import read_source
from kopt_daemon.toolchain.nvrtc import compile_program
from kopt_daemon.workload import prepare as planning
from kopt_daemon.workload.recording import dry_run as dry_runs
from tests.workload.planned import FILL

MAKEFILE = """
FLAGS = -arch=sm_60 -DLETTERS_A_BIN=4 $(shell touch touched)
ifeq ($(DEBUG),yes)
FLAGS += -DDEBUG
endif
letters: letters.cu
\tnvcc $(FLAGS) $< -o $@
run: letters
\t./letters 1000 > log
"""


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    folder = tmp_path_factory.mktemp("letters")
    (folder / "Makefile").write_text(MAKEFILE)
    return Path(shutil.copy(Path(__file__).with_name("letters.cu"), folder))


async def prepare(executor, path, name):
    source = read_source(path)
    return await executor.prepare(source, next(each for each in find_kernels(source) if each.name == name), Project())


def test_a_makefile_gives_its_flags_and_can_write_nothing(program):
    flags = flags_for(str(program), Project())
    assert (flags.defines, flags.architectures) == (("LETTERS_A_BIN=4",), ())
    assert flags_for(str(program), Project(flags=("-DLETTERS_A_BIN=2",))).defines == ("LETTERS_A_BIN=2",)
    assert not program.with_name("touched").exists()


@pytest.mark.asyncio(loop_scope="module")
@pytest.mark.parametrize(
    ("kernel", "old", "new"),
    [("count", "bin_of[text[i] - first_letter]", "(text[i] - first_letter) / 5"), ("advance", "+= STEP", "+= 2")],
)
async def test_what_only_a_run_shows_is_verified(executor, program, kernel, old, new):
    prepared, text = await prepare(executor, program, kernel), program.read_text()
    assert "a dry run of `./letters 1000`" in prepared.builds[0].plan.notes[0]
    options = GateOptions(sanitizer=False)
    assert not (await judge(executor, prepared, text, options)).rejected
    assert (await judge(executor, prepared, text.replace(old, new), options)).verdict == "wrong"


@pytest.mark.asyncio(loop_scope="module")
async def test_contents_that_an_earlier_kernel_computes_are_not_invented(executor, program):
    prepared = await prepare(executor, program, "walk")
    assert all(build.plan.origin != "capture" for build in prepared.builds)
    launches = {each.symbol: each.launch for each in dry_runs.dry_run(str(program), Project(), CPU).capture.kernels}
    assert launches["_Z4walkPKiPi"].buffers[0].saved == 0
    assert launches["_Z7link_upPii"].buffers[0].saved == 128


def test_a_gpu_times_the_size_that_the_program_is_run_with(tmp_path):
    main = "int main(int, char** v) { float* x; int n = atoi(v[1]); cudaMalloc(&x, 4 * n); fill<<<9, 64>>>(x, n); }"
    (tmp_path / "kopt.toml").write_text('[program]\nrun = "./main 5000"')
    (tmp_path / "main.cu").write_text(FILL + main)
    source, card = read_source(tmp_path / "main.cu"), CPU.model_copy(update={"id": "0", "memory_bytes": 1 << 30})
    plan = planning.prepare(source, find_kernels(source)[0], Project(root=str(tmp_path)), "sm_90", card).builds[0].plan
    assert plan.shapes[0].shape == {"n": 5000}


def test_a_parameter_that_is_only_read_is_told_from_one_that_is_written():
    text = "__global__ void k(int* read, int* written, int** kept, int* lent) { *written = read[*read]; *kept = lent; }"
    binary = compile_program(Program(text=text, names=("k",)), "sm_90")
    assert read_only_parameters(binary.ptx) == {binary.entry: [0]}


def test_a_run_outlasts_an_edit_of_a_kernel(program, monkeypatch):
    text, before = program.read_text(), dry_runs.dry_run(str(program), Project(), CPU)
    monkeypatch.setattr(dry_runs, "build_program", lambda *_: pytest.fail("it was built again"))
    program.write_text(text.replace("++steps", "steps += 1"))
    try:
        assert dry_runs.dry_run(str(program), Project(), CPU) == before
    finally:
        program.write_text(text)


PRYING = """
#include <cstdio>
#include <cstring>
#include <sys/socket.h>
__global__ void note(int read_key, int can_print, int has_socket, int read_data) {}
int main(int argc, char** argv) {
    bool has_socket = socket(AF_INET, SOCK_STREAM, 0) >= 0;
    note<<<1, 1>>>(!!fopen(".env", "r"), !!fopen("out", "w"), has_socket, !!fopen("data", "r"));
    puts("about to crash"), fflush(stdout);
    return *(volatile int*)0;
}
"""


def test_the_program_reads_only_its_data_and_a_crash_keeps_its_launches(tmp_path):
    for name, text in {"main.cu": PRYING, ".env": "KEY=1", "data": "1"}.items():
        (tmp_path / name).write_text(text)
    run = dry_runs.dry_run(str(tmp_path / "main.cu"), Project(), CPU)
    assert [each.data[0] for each in run.capture.kernels[0].launch.arguments] == [0, 1, 0, 1]
    assert not (tmp_path / "out").exists()
    assert "Segmentation fault" in run.ending and "about to crash" in run.ending


COUNTED = """extern "C" int cublasIsamax_v2(void*, int, const float*, int, int*);
__global__ void once() {}
__global__ void sized(int n) {}
int main() { int n = 7; once<<<1, 1>>>(); cublasIsamax_v2(0, 9, 0, 1, &n); sized<<<n, 1>>>(n); }"""


def test_no_driver_is_loaded_and_no_librarys_integer_is_invented(tmp_path, monkeypatch):
    (tmp_path / "libcuda.so.1").write_text("the real driver")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    (tmp_path / "main.cu").write_text(COUNTED)
    run = dry_runs.dry_run(str(tmp_path / "main.cu"), Project(), CPU)
    assert [each.symbol for each in run.capture.kernels] == ["_Z4oncev"]
    assert "an integer that a library computes" in run.ending


def test_a_program_that_hangs_is_stopped(tmp_path, monkeypatch):
    (tmp_path / "main.cu").write_text("__global__ void never() {}\nint main() { for (volatile int i = 0; ; i = i); }")
    monkeypatch.setattr(dry_runs, "SECONDS", 0.5)
    first = dry_runs.dry_run(str(tmp_path / "main.cu"), Project(), CPU, "never")
    assert "it was stopped after" in first.ending
    monkeypatch.setattr(dry_runs, "_record", lambda *given: first.model_copy(update={"timeouts": given[-1] + 1}))
    for now, timeouts in ((first.retry_at - 1, 1), (first.retry_at, 2)):
        monkeypatch.setattr(dry_runs.time, "time", lambda now=now: now)
        assert dry_runs.dry_run(str(tmp_path / "main.cu"), Project(), CPU, "never").timeouts == timeouts


WITHOUT_LIBRARY = """
#include <absent/solver.h>
#include "check.h"
__global__ void later(float* x) { *x = 2; }
int main(int count, char**) {
    float* x;
    cudaMalloc(&x, 400);
    if (count > 5) {
        solver_usage();
    }
    fill<<<9, 64>>>(x, 100);
    int blocks = check(x);
    later<<<blocks, 1>>>(x);
}"""


def test_a_missing_library_ends_a_run_only_where_it_is_needed(tmp_path):
    (tmp_path / "check.h").write_text("inline int check(float* x) {\n    solver_t solver;\n    return 3;\n}\n")
    (tmp_path / "main.cu").write_text(FILL + WITHOUT_LIBRARY)
    run = dry_runs.dry_run(str(tmp_path / "main.cu"), Project(root=str(tmp_path)), CPU)
    assert [each.symbol for each in run.capture.kernels] == ["_Z4fillPfi"]
    assert "It needs <absent/solver.h>, which is not installed" in run.ending
