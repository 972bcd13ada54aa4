"""`kopt optimize -- PROGRAM` and `kopt profile -- PROGRAM`, on a program that stands in for one with a GPU."""

import json
import signal
import subprocess
from pathlib import Path

import pytest

from kopt_daemon.cli.arguments import parse_arguments
from tests.program.made import RUN, make_project, reply
from tests.support import needs_no_gpu, wait_until

BUILT = ("--build", "make", "--", *RUN)
CHECK = f"{RUN[0]} app.py --strict"


@pytest.fixture
def app(kopt):
    kopt.extra = make_project(kopt.folder)
    return kopt


def tree(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def optimize(app, *arguments, status=0):
    return json.loads(app("optimize", "--json", *arguments, status=status).stdout)


def fates(result):
    return {each["name"]: (each["verdict"], each["speedup"]) for each in result["kernels"]}


def test_edits_are_proved_on_the_program_and_the_tree_changes_only_on_apply(app):
    reply(app.extra, "scale", "takes 150", threads=128, constant=True)
    reply(app.extra, "shift", "takes 100", threads=64, constant=True)
    before = tree(app.folder)
    result = optimize(app, *BUILT)
    assert tree(app.folder) == before
    assert (result["basis"], result["verdict"], result["speedup"]) == ("measured", "faster", pytest.approx(1000 / 350))
    assert fates(result) == {"scale": ("faster", 4), "shift": ("faster", 3), "gemm": (None, None), "tiny": (None, None)}
    shares, reasons = zip(*((each["share"], each["reason"]) for each in result["kernels"]), strict=True)
    assert shares == (0.6, 0.3, 0.095, 0.005) and "no source" in reasons[2] and "under 1%" in reasons[3]
    assert all(each in result["patch"] for each in ("int kThreads = 128;", "int kThreads2 = 64;"))
    assert app.json("diff")["patch"] == result["patch"]
    shown = " ".join(app("show").stdout.split())
    assert "GPU time: 1.00 ms → 350 µs (measured)" in shown and "copies to the GPU 40.0 µs 3 2.00 MB" in shown

    source = app.folder / "kernels.cu"
    source.write_text(source.read_text() + "// typed since\n")
    assert app.json("apply", "kernels.cu")["applied"]
    text = source.read_text()
    assert "takes 150" in text and "takes 100" in text and "typed since" in text

    app("export", result["run_id"], "-o", "../out")
    with pytest.MonkeyPatch.context() as other:
        other.setattr(app, "home", app.home.with_name("elsewhere"))
        assert "its commands are not run" in app.error("resume", "../out")
        app("daemon", "stop")


@pytest.mark.parametrize(
    ("remark", "flags", "reason"),
    [
        ("takes 600", (), "no clear gain in the program"),
        ("takes 1, misbehaves", (), "it prints `FAIL` instead of `PASS`"),
        ("takes 1, misbehaves", ("--check", CHECK), "--strict` failed with exit status 1"),
        ("takes 1, unbuildable", (), "`make` failed with exit status 2"),
    ],
)
def test_an_edit_that_does_not_hold_in_the_program_is_dropped_from_under_the_others(app, remark, flags, reason):
    reply(app.extra, "scale", remark, threads=128)
    reply(app.extra, "shift", "takes 100", threads=64)
    result = optimize(app, "--apply", *flags, *BUILT)
    assert result["speedup"] == pytest.approx(1000 / 800)
    assert fates(result)["scale"] == ("same", None) and reason in result["kernels"][0]["reason"]
    text = (app.folder / "kernels.cu").read_text()
    assert "x[i] * FACTOR" in text and "takes 100" in text
    assert "128" not in text and ", 64>>>" in text


def test_overloads_have_replies_of_their_own(app, tmp_path):
    source, program = app.folder / "kernels.cu", app.folder / "app.py"
    source.write_text(source.read_text().replace("shift(const float* x, float* y", "scale(const int* x, int* y"))
    source.write_text(
        source.read_text().replace("shift<<<blocks, 256>>>(x, y", "scale<<<blocks, 256>>>((int*)x, (int*)y")
    )
    program.write_text(program.read_text().replace("if folder :=", 'times["_Z5scalePKiPii"] = 600\nif folder :='))
    assert optimize(app, "--llm", f"manual:{tmp_path / 'asked'}", *BUILT)["status"] == "waiting"
    first, second = (tmp_path.joinpath("asked", f"{name}.r1.p1.prompt.md").read_text() for name in ("scale", "scale-2"))
    assert ("const int* x" in first.partition("It is launched")[0], "const int* x" in second) == (False, True)


def test_a_program_that_loads_its_old_kernels_proves_no_edit(app):
    reply(app.extra, "scale", "takes 150")
    result = optimize(app, *BUILT, "--stale")
    assert result["patch"] is None and "still runs the old kernels" in result["kernels"][0]["reason"]


def test_what_is_written_outside_the_project_ends_as_the_originals(app):
    reply(app.extra, "scale", "takes 1, misbehaves")
    optimize(app, *BUILT, "--log", log := app.folder.parent / "outside.txt")
    assert log.read_text() == "original"


def test_with_no_build_command_nothing_is_called_measured(app):
    subprocess.run(["make", "-s"], cwd=app.folder, check=True)
    app.write("kopt.toml", f'flags = "-DFACTOR=2.0f"\n[program]\nrun = {list(RUN)}')
    reply(app.extra, "shift", "takes 100")
    result = optimize(app, "--kernel", "shift")
    assert (result["basis"], result["verdict"], result["speedup"]) == ("projected", "correct", None)
    assert fates(result)["scale"] == (None, None) and "takes 100" in result["patch"]


def test_ctrl_c_ends_the_program_and_resume_asks_no_model_again(app):
    reply(app.extra, "scale", "takes 150")
    reply(app.extra, "shift", "takes 100, hangs")
    process = app.start("optimize", *BUILT)
    wait_until(Path(app.extra["HANGING"]).exists, 240)
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130
    searches = {each["run_id"] for each in app.json("list")["runs"] if Path(each["file"]).parent == app.folder}
    source = app.folder / "app.py"
    source.write_text(source.read_text().replace('"hangs" in code', "False"))
    reply(app.extra, "scale", "takes 1")
    result = app.json("resume")
    assert result["speedup"] == pytest.approx(1000 / 350)
    assert {each["run_id"] for each in result["kernels"][:2]} == searches


@needs_no_gpu
def test_profile_ranks_and_changes_nothing(app):
    before = tree(app.folder)
    result = json.loads(app("profile", "--json", *BUILT).stdout)
    assert [(each["name"], each["line"]) for each in result["kernels"]][:3] == [
        ("scale", 1),
        ("shift", 6),
        ("gemm", None),
    ]
    assert result["before"]["gpu_us"] == 1000 and tree(app.folder) == before
    assert result["outside"] == [{"kind": "copies to the GPU", "count": 3, "total_us": 40, "bytes": 2_000_000}]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("--build", "echo no rule; exit 2", "--", *RUN), ["failed with exit status 2", "no rule"]),
        (("--build", "nmake", "--", *RUN), ["`nmake` cannot be run"]),
        (("--", "sh", "-c", "read line || { echo no data; exit 1; }"), ["It gets no input", "no data"]),
        (("--max-seconds", "1", "--", "sh", "-c", "echo waiting; sleep 99"), ["did not end within 1 s", "waiting"]),
        (("--", "true"), ["never started CUDA"]),
        (("--check", "false", *BUILT), ["That is with no edit"]),
        (("--check", "true", "--", *RUN), ["Give the build command too"]),
        (("--kernel", "gemm", *BUILT), ["no kernel `gemm` that has its source"]),
        (("--shapes", "n=4", "--", *RUN), ["--shapes does not go with a whole program"]),
        (("kernels.cu", "--build", "make"), ["--build is for a whole program"]),
        (("--llm", "replay:absent", *BUILT), ["None of the program's kernels could be searched", "absent"]),
        ((), ["Name a FILE, or a program"]),
    ],
)
def test_bad_input_names_its_cause_with_the_commands_own_output(app, arguments, words):
    error = optimize(app, *arguments, status=2)["error"]
    assert all(each in error for each in words), error


@needs_no_gpu
def test_a_missing_gpu_is_told_before_a_build(kopt):
    assert "No NVIDIA GPU" in optimize(kopt, "--build", "false", "--", "./app", status=3)["error"]


def test_a_file_after_two_dashes_is_still_a_file_and_an_agent_cannot_start_a_program():
    assert parse_arguments(["optimize", "--", "-odd.cu"]).file == "-odd.cu"
    assert parse_arguments(["profile", "--", "sh", "--json"]).program == ["sh", "--json"]
    assert parse_arguments(["optimize", "--", "sh"], may_run_programs=False).run_command == "search:optimize"
