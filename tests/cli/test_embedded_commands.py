"""The .cu commands on a kernel in a Python file's strings."""

import subprocess

from tests.embedded import MODEL, line_with


def test_kernels_and_findings_stand_on_the_python_files_lines(kopt):
    file = kopt.write("model.py", MODEL)
    kopt.write("plain.py", "print('no kernels')")
    wanted = [("add_one", line_with("void add_one")), ("flip", line_with("void flip"))]
    assert [(each["name"], each["line"]) for each in kopt.json("kernels", kopt.folder)["kernels"]] == wanted
    reports = kopt.json("check", file)["kernels"]
    assert [(each["name"], each["line"]) for each in reports] == wanted
    assert all(each["launch"]["origin"] == "inferred" for each in reports)
    conflict = next(each for each in reports[1]["findings"] if each["code"] == "bank-conflict")
    assert conflict["line"] == line_with("= tile[threadIdx.x]")
    assert kopt.json("check", file, "--line", conflict["line"])["kernels"][0]["name"] == "flip"


def test_the_patch_and_apply_both_edit_the_string(kopt):
    file = kopt.write("model.py", MODEL)
    run = kopt.json("optimize", file, "--kernel", "flip", "--device", "cpu", "--llm", "none")
    subprocess.run(["patch", "-p1", "-o", "patched.py"], input=run["patch"], text=True, cwd=kopt.folder, check=True)
    kopt("apply", run["run_id"])
    assert (
        file.read_text()
        == (kopt.folder / "patched.py").read_text()
        == MODEL.replace("[TILE][TILE]", "[TILE][TILE + 1]")
    )


def test_two_python_files_are_compared_by_one_kernel(kopt):
    wrong = kopt.write("wrong.py", "# moved\n" + MODEL.replace("+= 1.0f", "+= 2.0f"))
    outcome = kopt.json(
        "compare", kopt.write("model.py", MODEL), wrong, "--kernel", "add_one", "--device", "cpu", status=1
    )
    assert outcome["verdict"] == "wrong"


def test_what_cannot_be_read_is_explained(kopt):
    assert "Choose from: add_one (line 8)" in kopt.error("check", kopt.write("model.py", MODEL), "--kernel", "other")
    assert "no `cuda_sources`" in kopt.error("check", kopt.write("plain.py", "import triton\n"))
    assert "bad.py:1: " in kopt.error("check", kopt.write("bad.py", "def (\n" + MODEL))
    unknown = kopt.write("unknown.py", MODEL.replace("TILE = 32", "TILE = best_tile()"))
    assert "unknown.py:4: " in (error := kopt.error("bench", unknown, "--kernel", "flip")) and "`best_tile()`" in error
