"""A candidate judged as KernelBench and CudaForge judge one: `build FOLDER`, then `check FOLDER`. Prints seconds.

Importing torch and opening the GPU are left out, and the inputs are made on the GPU: all in this path's favour.
"""

import json
import shutil
import sys
import time
from pathlib import Path
from typing import Any

import torch
from torch.utils.cpp_extension import load_inline

_HERE = Path(__file__).parent
_SOURCES = (_HERE.parents[1] / "tests" / "candidates" / "transpose.tiled.cu", _HERE / "transpose_binding.cu")
_SIDE, _CHECKS, _WARM_UPS, _TIMINGS = 8192, 5, 3, 100


def _extension(folder: Path) -> Any:
    return load_inline(
        name="transposed",
        cpp_sources="torch::Tensor transposed(torch::Tensor in);",
        cuda_sources="\n".join(source.read_text() for source in _SOURCES),
        functions=["transposed"],
        build_directory=str(folder),
    )


def build(folder: Path) -> dict[str, float]:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    started = time.perf_counter()
    _extension(folder)
    return {"build": time.perf_counter() - started}


def check(folder: Path) -> dict[str, float]:
    sys.path.insert(0, str(folder))  # Asking `load_inline` again could start a second build.
    candidate, inputs = __import__("transposed").transposed, torch.rand(_SIDE, _SIDE, device="cuda")
    torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(_CHECKS):
        inputs.uniform_()
        if not torch.allclose(candidate(inputs), inputs.t().contiguous(), rtol=1e-4, atol=1e-4):
            raise SystemExit("The candidate is wrong.")
    checked = time.perf_counter()
    for function in (candidate, lambda matrix: matrix.t().contiguous()):
        for _ in range(_WARM_UPS + _TIMINGS):
            before, after = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            before.record()
            function(inputs)
            after.record()
            torch.cuda.synchronize()
    return {"check": checked - started, "timing": time.perf_counter() - checked}


if __name__ == "__main__":
    print(json.dumps({"build": build, "check": check}[sys.argv[1]](Path(sys.argv[2]))))
