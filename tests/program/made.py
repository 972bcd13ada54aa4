"""A project whose program needs no GPU, and a kopt that takes the machine to have one to capture on."""

import json
import os
import shutil
import sys
from pathlib import Path

from tests.startup import sitecustomize

RUN = (sys.executable, "app.py")
_WITH_DRIVER = """
after_import("kopt_daemon.workload.capture.recording", lambda module: setattr(module, "has_driver", lambda: True))
"""


def make_project(folder):
    """Returns the environment to run kopt in. The project's `nvcc` does nothing."""
    shutil.copytree(Path(__file__).with_name("project"), folder, dirs_exist_ok=True)
    shutil.copy(shutil.which("true"), folder / "nvcc")
    (site := folder.parent / f"{folder.name}-site").mkdir()
    (site / "sitecustomize.py").write_text(sitecustomize.source(os.environ.get("KOPT_HOME", site)) + _WITH_DRIVER)
    replies = site / "replies"
    replies.mkdir()
    one_reply = {"MAX_ITERATIONS": "1", "HP_CANDIDATE_COUNT": "1", "LLM_PROVIDER": f"replay:{replies}"}
    modules = os.pathsep.join(filter(None, (str(site), os.environ.get("PYTHONPATH"))))
    return {"PYTHONPATH": modules, "GPU_IDS": "cpu", "HANGING": str(site / "hanging"), **one_reply}


def reply(environment, kernel, remark, threads=256, constant=False):
    """The model's rewrite of `scale` or `shift`, with a remark that tells the program how to behave."""
    value = {"scale": "FACTOR * x[i]", "shift": "1.0f + x[i]"}[kernel]
    launch = f"// kopt: launch <<<(n + {threads - 1}) / {threads}, {threads}>>>\n" * (threads != 256)
    if constant:
        launch = f"// kopt: launch <<<(n + kThreads - 1) / kThreads, kThreads>>>\nconstexpr int kThreads = {threads};\n"
    code = f"""{launch}__global__ void {kernel}(const float* x, float* y, int n) {{  // {remark}
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n) return;
    y[i] = {value};
}}"""
    file = Path(environment["LLM_PROVIDER"].removeprefix("replay:"), f"{kernel}.r1.p1.reply.md")
    file.write_text(f"Method: early return\n\n```cuda\n{code}\n```\n")


if __name__ == "__main__":
    variables = make_project(Path(sys.argv[1]))
    reply(variables, "scale", "takes 150")
    reply(variables, "shift", "takes 300")
    print(json.dumps(variables))
