"""What a `load_inline` build costs after each kind of edit: `python -m benchmarks.extension_builds [--no-baseline]`.

Needs a GPU, nvcc and PyTorch with CUDA. It starts from an empty cache, and runs every extension to check its output.
"""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from kopt_daemon.runner.extension.hook import install, start_builder

SOURCES = Path(__file__).parents[1] / "tests" / "extension" / "sources"
REPEATS = 3


def timed_build(name: str, text: str, function: str = "run", **options: Any) -> float:
    import torch
    from torch.utils import cpp_extension

    started = time.perf_counter()
    module = cpp_extension.load_inline(
        name,
        f"torch::Tensor {function}(torch::Tensor x);",
        text.replace("run(", f"{function}("),
        functions=[function],
        extra_cuda_cflags=["-O3"],
        **options,
    )
    seconds = time.perf_counter() - started
    values = torch.randn(100_003, device="cuda")
    assert torch.equal(getattr(module, function)(values), 2 * values), name
    return seconds


def measure(folder: Path, baseline: bool) -> dict[str, object]:
    plain = (SOURCES / "plain.cu").read_text()
    results = {"PyTorch's own build": timed_build("own", plain, build_directory=str(folder))} if baseline else {}
    (folder / "cache").mkdir()
    builder = start_builder(folder / "cache")
    install(builder, folder)
    results["first build, empty cache"] = timed_build("first", plain)
    edits = {
        "device code changed": lambda n: timed_build(f"d{n}", plain.replace("UNROLL 2", f"UNROLL {3 + n}")),
        "launcher changed": lambda n: timed_build(f"l{n}", plain.replace("1024", str(2048 << n))),
        "new extension": lambda n: timed_build(f"n{n}", plain.replace("256", str(32 << n)), f"run{n}"),
        "only the name changed": lambda n: timed_build(f"r{n}", plain),
    }
    results |= {name: statistics.median(map(edit, range(REPEATS))) for name, edit in edits.items()}
    results |= {
        f"{name}.cu": timed_build(name, (SOURCES / f"{name}.cu").read_text()) for name in ("templates", "symbols")
    }
    builder.close()
    fallbacks = [build.message for build in builder.builds if build.how in ("unsplit", "whole")]
    return {"seconds": {name: round(value, 2) for name, value in results.items()}, "fell back": fallbacks}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        print(json.dumps(measure(Path(temporary), "--no-baseline" not in sys.argv), indent=1))
