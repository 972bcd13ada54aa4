"""`kopt optimize` and `kopt profile` on Python targets, with real PyTorch and Triton's interpreter."""

import shutil

import pytest

from tests.support import EXAMPLES, private_kopt

pytest.importorskip("torch")

PYTHON = EXAMPLES / "python"
QUICK = ("--device", "cpu", "--max-iters", "1", "--hp-candidate-count", "1", "--no-compile")
DIAGONAL = """\
import torch

class Model(torch.nn.Module):
    def forward(self, scales, matrix):
        dense = torch.diag(scales)
        return dense @ matrix

size = 1024

def get_inputs():
    return [torch.rand(size), torch.rand(size, size)]

def get_init_inputs():
    return []
"""
SCALED = """\
import torch

class ModelNew(torch.nn.Module):
    def forward(self, scales, matrix):
        return scales[:, None] * matrix
"""


def reply(kopt, name, code):
    kopt.write(f"replies/{name}.reply.md", f"Method: rewrite\n```python\n{code}```\n")


def test_a_wrong_reply_is_repaired_and_the_solution_is_a_new_file(kopt):
    problem = kopt.write("diagonal.py", DIAGONAL)
    taken = kopt.write("diagonal_new.py", "# Mine.\n")
    reply(kopt, "diagonal.r1.p1", SCALED.replace("[:, None]", ""))
    reply(kopt, "diagonal.r1.p1.fix1", SCALED)
    run = kopt.json("optimize", problem, *QUICK, "--llm", "replay:replies", "--record", "asked", "--apply")
    assert (run["trials"], run["verdict"], run["speedup_over_eager"]) == (2, "faster", run["speedup"])
    assert (problem.read_text(), taken.read_text()) == (DIAGONAL, "# Mine.\n")
    assert (run["output"], (kopt.folder / "diagonal_new2.py").read_text()) == (
        str(taken.with_stem("diagonal_new2")),
        SCALED,
    )
    assert "aten::matmul`, from line 6" in (kopt.folder / "asked/diagonal.r1.p1.prompt.md").read_text()

    assert "never overwritten" in kopt.error("apply", "diagonal", "-o", "diagonal.py")
    assert "+class ModelNew" in kopt("diff", "diagonal").stdout
    assert "wrong" in kopt("show", "diagonal", "--html", "run.html").stdout
    kopt("export", "diagonal", "-o", "out")
    assert (kopt.folder / "out/best.py").read_text() == SCALED
    with private_kopt(kopt.folder / "laptop") as laptop:
        laptop("import", kopt.folder / "out")
        assert laptop.json("apply")["output"] == str(laptop.folder / "diagonal_new.py")


def test_a_task_gets_a_submission_through_a_manual_run(kopt):
    pytest.importorskip("triton")
    task = shutil.copytree(PYTHON / "vector_add", kopt.folder / "vector_add")
    assert kopt.json("optimize", task, *QUICK, "--llm", "manual:replies", "--for-gpu", "H100")["status"] == "waiting"
    assert "`custom_kernel`" in (kopt.folder / "replies/vector_add.r1.p1.prompt.md").read_text()
    reply(kopt, "vector_add.r1.p1", (task / "with_triton.py").read_text())
    run = kopt.json("resume", task)
    assert (run["verdict"], run["speedup"], run["output"]) == ("correct", None, str(task / "submission_new.py"))


def test_a_submission_changes_only_when_applied(kopt):
    slow = DIAGONAL.replace("class Model(", "class ModelNew(")
    problem, mine = kopt.write("own.py", DIAGONAL.replace("1024", "1032")), kopt.write("mine.py", slow)
    assert "Name its problem first" in kopt.error("optimize", mine)
    reply(kopt, "own.r1.p1", SCALED)
    run = kopt.json("optimize", problem, mine, *QUICK, "--llm", "replay:replies")
    assert (run["verdict"], run["output"], mine.read_text()) == ("faster", None, slow)
    assert run["speedup_over_eager"] is not None
    mine.write_text(slow + "# Edited.\n")
    assert "left alone" in kopt.error("apply", run["run_id"])
    mine.write_text(slow)
    kopt("apply", run["run_id"])
    assert mine.read_text() == SCALED


def test_a_folder_is_scored_over_all_its_problems_and_resumed(kopt):
    for number, size in ((2, "1040"), (10, "1048")):
        kopt.write(f"level/{number}_diagonal.py", DIAGONAL.replace("1024", size))
    kopt.write("level/3_broken.py", DIAGONAL + "(")
    kopt.write("level/helpers.py", "x = 1\n")
    reply(kopt, "2_diagonal.r1.p1", SCALED)
    first = kopt.json("optimize", "level", *QUICK, "--llm", "manual:replies")
    assert [each["status"] for each in first["problems"]] == ["done", "failed", "waiting"]
    assert first["fast_1"] == pytest.approx(1 / 3)

    reply(kopt, "10_diagonal.r1.p1", SCALED)
    resumed = kopt("resume", "level")
    assert "fast_1 67%" in resumed.stdout
    assert "2_diagonal: finished in the run" in resumed.stderr
    assert sorted(path.name for path in (kopt.folder / "kopt-level").iterdir()) == [
        "10_diagonal_new.py",
        "2_diagonal_new.py",
    ]
    again = kopt.json("optimize", "level", *QUICK, "--llm", "manual:replies")
    assert [each["run_id"] for each in again["problems"]] == [each["run_id"] for each in first["problems"]]


def test_problems_of_one_name_get_replies_of_their_own(kopt):
    for name in ("old/twin", "new/twin", "a-b", "a_b", "lone"):
        kopt.write(f"twins/{name}.py", DIAGONAL)
    kopt("optimize", "twins", *QUICK, "--llm", "manual:replies", "--for-gpu", "H100")
    asked = sorted(path.name.removesuffix(".r1.p1.prompt.md") for path in (kopt.folder / "replies").iterdir())
    assert asked == ["a_b", "a_b_2", "lone", "new_twin", "old_twin"]


def test_a_profile_on_the_cpu_puts_each_operator_on_its_line(kopt):
    found = kopt.json("profile", kopt.write("diagonal.py", DIAGONAL), "--device", "cpu")
    assert {(each["name"], each["line"]) for each in found["kernels"]} == {("aten::diag", 5), ("aten::matmul", 6)}
    assert (found["timing"]["clock"], sum(each["share"] for each in found["kernels"])) == ("wall", pytest.approx(1))


def test_bad_input_is_named(kopt):
    assert "lacks `Model`" in kopt.error("optimize", kopt.write("empty/other.py", "x = 1\n"))
    assert "holds no KernelBench problem" in kopt.error("optimize", "empty")
    assert "-o is for Python" in kopt.error("optimize", kopt.example("scale.cu"), "-o", "x.py")
    assert "takes a model" in kopt.json("optimize", PYTHON / "softmax.py", "--device", "cpu")["reason"]
