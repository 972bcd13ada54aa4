"""The tuner's work on generated kernels grows as their text does. Work is counted in calls, not in seconds."""

import cProfile
import pstats

import pytest

from kopt_daemon.search.tuner.space import Space
from tests.search.tuner.tuned import Tuned

HEAD = "__global__ void k(float* y, const float* x, float w, int n) {\n"
HEAD += "int i = blockIdx.x * blockDim.x + threadIdx.x;\nif (i >= n) return;\nfloat v0 = x[i];\n"
LAUNCH = "void run(float* y, float* x, float w, int n) { k<<<(n + 255) / 256, 256>>>(y, x, w, n); }"
STEPS = {
    "quotients": "float {new} = {old} / w + 0.5 * x[i];",
    "powers": "float {new} = powf({old} + w, 2) + powf(x[i], 5);",
    "late initializers": "float {new};\n{new} = {old} < x[i] ? w : {old};\nif ({new} > w) y[i] = {new};",
}


def calls(folder, step, count):
    steps = "\n".join(step.format(old=f"v{at}", new=f"v{at + 1}") for at in range(count))
    original = Tuned(folder, f"{HEAD}{steps}\ny[i] = v{count};\n}}\n{LAUNCH}").original
    with cProfile.Profile() as profile:
        assert Space(original, {"n": 512}, None).knobs
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_four_times_the_statements_take_about_four_times_the_work(tmp_path, step):
    assert calls(tmp_path, step, 40) < 5 * calls(tmp_path, step, 10)
