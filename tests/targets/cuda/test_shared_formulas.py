"""A model's kernel must go on calling a formula that the host calls too."""

import pytest

from benchmarks.harness import prepare
from kopt_daemon.core.settings import Budget, Settings
from kopt_daemon.search.driver import SearchDriver
from kopt_daemon.store.store import Store
from kopt_daemon.targets.cuda.search.shared_formulas import shared_formulas
from kopt_daemon.targets.cuda.search.target import optimize
from tests.search.scripted import ScriptedModel

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.usefixtures("short_gate")]

KERNEL = """\
__global__ void sample(float* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = %s;
}
"""
PROGRAM = f"""\
__host__ __device__ float curve(float x) {{
    if (x < 0) return 0;  // return early;
    return 2 * x + 1;
}}
__host__ __device__ float half_of(float x) {{ return x / 2; }}
__host__ __device__ int last(int n) {{ return n - 1; }}
{KERNEL % "curve(half_of(i)) + last(1)"}
float run(float* y, int n) {{
    sample<<<(n + 63) / 64, 64>>>(y, n);
    return curve(last(n));
}}
"""


async def test_only_real_functions_of_both_sides_count(executor, tmp_path):
    (path := tmp_path / "sample.cu").write_text(PROGRAM)
    original = await prepare(executor, path)
    assert shared_formulas(original.source, original.kernel) == ["curve"]


@pytest.mark.parametrize(
    ("value", "is_refused"), [("curve(0.5f * i)", False), ("i + 1.0f", True), ("i ? i + 1.0f : curve(0)", True)]
)
async def test_a_closed_form_is_refused(executor, tmp_path, value, is_refused):
    if executor.facts.is_gpu:
        pytest.skip("only a faster version gets this far on a GPU")
    (path := tmp_path / "sample.cu").write_text(PROGRAM)
    model, store = ScriptedModel({"r1.p1": f"```cuda\n{KERNEL % value}```"}), Store(tmp_path / "store.sqlite")
    driver = SearchDriver(Settings(budget=Budget(rounds=1, proposals=1)), executor, store, model, lambda _: None)
    try:
        run = await optimize(await prepare(executor, path), (), driver)
    finally:
        await store.close()
    assert (run.offer is None) == is_refused
    if is_refused:
        assert "once `curve` returns something else" in model.questions["r1.p1.fix1"].messages[-1].text
