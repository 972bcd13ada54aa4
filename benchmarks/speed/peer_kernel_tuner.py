"""Kernel Tuner, with its answer check, on each space. Prints its variants and seconds.

Its import, the GPU's opening, the inputs and the answer are left out, as kopt's start is.
"""

import json
import re
import time
import traceback
from typing import Any

import numpy as np
from kernel_tuner import tune_kernel  # type: ignore[import-not-found,import-untyped,unused-ignore]

from benchmarks.speed.spaces import SIDE, SPACES, Space

_STEPS = ("compile_time", "verification_time", "benchmark_time")


def sweep(space: Space, backend: str, most_values: int | None = None) -> dict[str, Any]:
    text = space.file.read_text()
    declared = re.findall(r"(\w+) in ([\d, ]+)", text.partition("// kopt: tune")[2].partition("\n")[0])
    values = {name: [int(value) for value in listed.split(",")][:most_values] for name, listed in declared}
    kernel = text[text.index("__global__") : text.index("void launch")]
    inputs = np.random.default_rng(0).random((SIDE, SIDE), dtype=np.float32)
    arguments = [inputs, np.zeros_like(inputs), np.int32(SIDE), np.int32(SIDE)]
    answer = [None, np.ascontiguousarray(inputs.T), None, None]
    started = time.perf_counter()
    results, _ = tune_kernel(
        "transpose",
        kernel,
        (SIDE, SIDE),
        arguments,
        values,
        block_size_names=list(space.block),
        grid_div_x=[space.tile[0]],
        grid_div_y=[space.tile[1]],
        restrictions=[f"{space.block[0]} * {space.block[1]} <= 1024"],
        answer=answer,
        lang=backend,
        quiet=True,
    )
    seconds = time.perf_counter() - started
    timed = [result for result in results if isinstance(result.get("time"), float)]
    steps = {step: sum(result.get(step) or 0 for result in timed) / 1000 for step in _STEPS}
    return {"variants": len(timed), "seconds": seconds, "steps": steps, "backend": backend}


def working_backend() -> str:
    """Its default, or else CuPy. Trying one variant also opens the GPU."""
    try:
        sweep(SPACES[0], "nvcuda", most_values=1)
    except Exception:
        traceback.print_exc()
        sweep(SPACES[0], "cupy", most_values=1)
        return "cupy"
    return "nvcuda"


if __name__ == "__main__":
    chosen = working_backend()
    print(json.dumps({space.name: sweep(space, chosen) for space in SPACES}))
