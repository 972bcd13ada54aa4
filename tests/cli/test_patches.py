import base64
import subprocess


def test_a_patch_for_a_gbk_file_applies(kopt):
    file = kopt.example("transpose_tiled.cu")
    file.write_bytes(file.read_text().replace(";\n", ";  // 转置矩阵的分块\n").encode("gbk"))
    run = kopt.json("tune", file, "--device", "cpu")
    patch = base64.b64decode(run["patch_base64"])
    assert kopt.json("diff", run["run_id"])["patch_base64"] == run["patch_base64"]
    kopt("export", run["run_id"], "-o", "out")
    assert next(file.parent.glob("out/**/best.patch")).read_bytes() == patch
    subprocess.run(["git", "apply", "--check"], input=patch, cwd=file.parent, check=True)


def test_an_invalid_candidate_is_reported_before_a_missing_device(kopt):
    file = kopt.example("scale.cu")
    candidate = file.with_name("edit.cu")
    candidate.write_text(file.read_text().replace("threadIdx", "threadId"))
    assert "invalid" in kopt("compare", file, candidate, "--device", "63", status=1).stdout
