"""`kopt optimize -- PROGRAM` on neighbouring launches."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from tests.program.fusion.made import PAIRS, PLUS_ONE, PROJECT, SYNC, TWICE, write_program
from tests.program.made import make_project

MEMSET = "cudaMemset(middle, 0, bytes);"
REPLY = """Method: recompute the neighbour

```cuda
{heading} {{
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) out[i] = 2.0f * x[i] + 2.0f * x[(i + 1) % n];
}}
```
"""
HEADING = "__global__ void twice_pairs(const float* x, float* y, int n, float* out, dim3 pairs_grid, dim3 pairs_block)"


def optimized(kopt, *arguments):
    result = json.loads(kopt("optimize", "--json", "--apply", *arguments).stdout)
    fusions = {each["kind"]: each["verdict"] for each in result["fusions"]}
    return result, fusions, " ".join((kopt.folder / "main.cu").read_text().split())


def test_a_models_fusion_and_a_needless_memset_are_proved_on_the_program(kopt):
    kopt.extra = make_project(kopt.folder)
    shutil.copy(PROJECT / "app.py", kopt.folder)
    write_program(kopt.folder, MEMSET, TWICE, SYNC, PAIRS, SYNC)
    replies = Path(kopt.extra["LLM_PROVIDER"].removeprefix("replay:"))
    (replies / "twice_pairs.r1.p1.reply.md").write_text(REPLY.format(heading=HEADING))
    (kopt.folder / "kernels.cu").unlink()
    result, fusions, text = optimized(kopt, "--build", "cp main.cu main.built", "--", sys.executable, "app.py")
    assert fusions == {"memset": "faster", "fusion": "faster", "synchronize": "same"}, result["fusions"]
    assert result["speedup"] == pytest.approx(3)
    assert f"{{ twice_pairs<<<blocks, 256>>>(in, n, out); {SYNC} }}" in text and "void pairs" not in text


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("statements", "kinds"),
    [((MEMSET, TWICE, PLUS_ONE), ["memset", "fusion"]), ((TWICE, SYNC, PAIRS, SYNC), ["synchronize"])],
)
def test_on_a_gpu_with_no_model(kopt, statements, kinds):
    write_program(kopt.folder, *statements)
    result, fusions, _ = optimized(
        kopt, "--no-sanitizer", "--build", "nvcc -arch=native main.cu -o main", "--", "./main"
    )
    assert list(fusions) == kinds and result["basis"] == "measured"
    assert all(each["verdict"] == "faster" or "dropped" in each["reason"] for each in result["fusions"]), result[
        "fusions"
    ]
