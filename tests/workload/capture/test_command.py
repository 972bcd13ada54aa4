"""`kopt capture` with the real injection library, inside a program that mocks the driver."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from kopt_daemon.cli.main import main
from kopt_daemon.core.build import Program
from kopt_daemon.core.errors import InputError
from kopt_daemon.toolchain.nvrtc import compile_program
from kopt_daemon.toolchain.toolkit import include_folders
from kopt_daemon.workload.capture import recording
from kopt_daemon.workload.capture.demangle import demangle
from kopt_daemon.workload.capture.recording import find_cupti
from kopt_daemon.workload.capture.store import captures_for

SCALE = """
__constant__ int table[4];
__global__ void scale(const int* ids, float* out, int n) { out[blockIdx.x * 32 + threadIdx.x] = table[ids[n - 1]]; }
"""


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mock")
    includes = [f"-I{each}" for each in (find_cupti()[0], *include_folders())]
    source = Path(__file__).with_name("programs") / "mock_driver.cpp"
    command = ["g++", "-std=c++17", *includes, source, "-rdynamic", "-Wl,-soname,libcuda.so.1", "-ldl", "-o", "app"]
    subprocess.run(command, cwd=folder, check=True)
    (folder / "scale.cubin").write_bytes(compile_program(Program(text=SCALE, names=("scale",)), "sm_90").image)
    return [str(folder / "app"), str(folder / "scale.cubin")]


@pytest.fixture
def kopt(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(recording, "has_driver", lambda: True)
    (tmp_path / "scale.cu").write_text(SCALE)
    return lambda *arguments: (main(["capture", *arguments]), *capfd.readouterr())


def test_it_ranks_kernels_and_keeps_the_launch_that_takes_the_most_time(kopt, program, tmp_path):
    status, out, err = kopt("--json", "--", *program, "0")
    assert status == 0
    assert "the program's own output" in err
    ranked = [(each["name"], each["share"], each["launches"], each["line"]) for each in json.loads(out)["kernels"]]
    assert ranked == [("fill<at::native::Zero>", 2208 / 2976, 1, None), ("scale", 768 / 2976, 7, 3)]
    [(path, capture, _)] = captures_for(str(tmp_path / "scale.cu"), None)
    library, launch = (kernel.launch for kernel in capture.kernels)
    assert library is None
    assert (launch.geometry.grid, launch.arguments[2].data) == ((3, 1, 1), (96).to_bytes(4, "little"))
    assert [(each.address - each.base, each.reach) for each in launch.buffers] == [(64, 4032), (2048, 2048)]
    assert (path / launch.buffers[0].file).read_bytes()[:16:4] == bytes([0, 1, 2, 3])
    assert [(each.symbol, (path / each.file).read_bytes()[::4]) for each in launch.variables] == [
        ("table", b"\5\6\7\10")
    ]
    times = [each.nanoseconds for each in capture.kernels[1].recorded]
    assert len(times) > 1 and times == sorted(times, reverse=True)
    assert (launch.count, launch.mean_us) == (5, 0.096)
    assert [each.before.saved for each in launch.buffers] == [64, 2048]
    # Equal contents share a file.
    assert {each.name for each in path.iterdir()} == {"capture.json", *launch.files}


def test_copies_memsets_and_gaps_are_timed(kopt, program):
    with recording.Injection(recording.NO_KERNEL) as injection:
        subprocess.run([*program, "0"], env=injection.variables, check=True)
        journal = injection.journal()
    assert [tuple(dict(each).values()) for each in journal.outside] == [
        ("copies to the GPU", 1, 0.4, 4096),
        ("gaps", 7, 0.17, 0),
        ("memsets", 1, 0.02, 64),
    ]
    assert journal.waits["_Z5scalePKiPfi"] == 160


def test_with_no_command_it_runs_the_projects_own_in_its_folder(kopt, program, tmp_path, monkeypatch):
    (tmp_path / "kopt.toml").write_text(f"[program]\nrun = 'test -f scale.cu && {' '.join(program)} 0'")
    (tmp_path / "below").mkdir()
    monkeypatch.chdir(tmp_path / "below")
    status, out, err = kopt("--json")
    assert (status, json.loads(out)["kernels"][1]["line"]) == (0, 3)
    assert "Running `sh -c 'test -f scale.cu" in err


def test_no_key_reaches_the_program_or_the_capture(kopt, program, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-made-up-1")
    status, out, _ = kopt(
        "--json", "--", "sh", "-c", 'test -z "$OPENAI_API_KEY" && exec "$@"', "sk-made-up-1", *program, "0"
    )
    folder = Path(json.loads(out)["path"])
    kept = b"".join(file.read_bytes() for file in (folder, *folder.rglob("*")) if file.is_file())
    assert status == 0 and b"KOPT_KEY_" in kept and b"sk-made-up-1" not in kept


def test_a_failing_program_is_reported_and_its_launches_replace_the_last_run(kopt, program, tmp_path):
    kopt("--", *program, "7")
    status, out, _ = kopt(
        "--kernel",
        "fill",
        "--",
        *program,
        "7",
    )
    assert status == 1
    assert "failed with exit status 7" in out
    [stored] = captures_for(str(tmp_path / "scale.cu"), None)
    assert [bool(kernel.launch) for kernel in stored.capture.kernels] == [True, False]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "Give either a program"),
        (("--", "./absent"), "not a program that can be run"),
        (("--", "true", "--json"), "never started CUDA"),
        (("--", "false"), "exit status 1 before it launched a kernel"),
        (("--", "sh", "-c", "kill -SEGV $$"), "signal 11"),
    ],
)
def test_bad_input(kopt, arguments, message):
    status, _, err = kopt(*arguments)
    assert status == 2
    assert message in err


@pytest.mark.parametrize("kept", [0, 30, -30])
def test_a_damaged_capture_is_refused_where_it_may_apply(kopt, program, tmp_path, kept):
    manifest = Path(json.loads(kopt("--json", "--", *program, "0")[1])["path"], "capture.json")
    manifest.write_text(manifest.read_text()[:kept])
    try:
        with pytest.raises(InputError, match=f"{manifest.parent} is damaged"):
            captures_for(str(tmp_path / "scale.cu"), None)
        if kept < 0:
            assert captures_for("/another/project/scale.cu", None) == []
    finally:
        shutil.rmtree(manifest.parent)
    assert captures_for(str(tmp_path / "scale.cu"), None) == []


def test_a_newer_capture_is_passed_over(kopt, program, tmp_path, caplog):
    path = Path(json.loads(kopt("--json", "--", *program, "0")[1])["path"])
    (path / "capture.json").write_text('{"format": 2}')
    assert captures_for(str(tmp_path / "scale.cu"), None) == []
    assert str(path) in caplog.text


@pytest.mark.parametrize(
    ("symbol", "declaration"),
    [
        ("plain", ("plain", None)),
        ("_ZN3ops5shiftIfLi2EEEvPT_S1_i", ("ops::shift<float, 2>", "float*, float, int")),
        ("_ZN37_GLOBAL__N__a1b2c3d4_4_a_cu_e5f6a7b8x4fillEPFviE", ("fill", "void (*)(int)")),
    ],
)
def test_names(symbol, declaration):
    assert demangle(symbol) == declaration
