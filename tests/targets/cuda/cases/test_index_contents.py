"""Originals that work only with some of the indices that kopt could draw."""

from contextlib import suppress

import pytest

from kopt_daemon.core.errors import InputError
from kopt_daemon.targets.cuda.runner.client import RunnerClient
from kopt_daemon.targets.cuda.runner.server import RunnerServer

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.usefixtures("short_gate")]
on_cpu = pytest.mark.parametrize("executor", ["cpu"], indirect=True)
"""On a GPU, whether a race shows is chance."""


def indexed(statement):
    return f"""
__global__ void move(const int* ids, const int* x, int* y, int n) {{
    int i = blockIdx.x * 64 + threadIdx.x;
    if (i < n) {statement};
}}
void run(const int* ids, const int* x, int* y, int n) {{ move<<<(n + 63) / 64, 64>>>(ids, x, y, n); }}
"""


async def test_a_scatter_gets_distinct_indices_and_counts_from_one(compare):
    scatter = indexed("y[ids[i] - 1] += x[i]")
    outcome = await compare(scatter, ("ids[i] - 1", "-1 + ids[i]"))
    assert not outcome.rejected, outcome.reason
    assert "no index in `ids` repeats" in outcome.checks[0].detail
    assert "left out" not in outcome.checks[0].detail
    assert (await compare(scatter, ("ids[i] - 1", "i"))).verdict == "wrong"


async def test_indices_still_repeat_where_the_original_allows_it(compare):
    marks = indexed("y[ids[i]] = 1")
    outcome = await compare(marks, ("y[ids[i]] = 1", "y[ids[i]] = 2 - 1"))
    assert not outcome.rejected, outcome.reason
    assert "repeats" not in outcome.checks[0].detail


@on_cpu
async def test_indices_still_repeat_where_an_atomic_orders_them(compare):
    ranks = indexed("{ atomicAdd(&y[ids[i]], 1); last[ids[i]] = i; }").replace("const int* x", "int* last")
    with suppress(InputError):  # Its results may change too often for any verdict.
        outcome = await compare(ranks.replace("ids, x,", "ids, last,"), ("atomicAdd(&y[ids[i]], 1)", "y[ids[i]] += 1"))
        assert outcome.rejected


@on_cpu
async def test_a_thread_that_adds_through_several_indices_gets_no_distinct_ones(compare):
    runs = indexed("for (int at = 8 * i; at < 8 * i + 8; ++at) y[ids[at]] += x[at]")
    with pytest.raises(InputError, match="itself"):
        await compare(runs, ("++at", "at++"))


@on_cpu
async def test_a_difference_is_no_verdict_where_the_original_races_on_any_indices(compare, monkeypatch):
    """A GPU tends to repeat one order of blocks, so that the original seems to agree with itself."""
    call = RunnerClient.call

    async def as_if_repeatable(self, seconds, method, *arguments):
        if method is RunnerServer.allow_for_rounding:
            return await call(self, seconds, RunnerServer.compare)
        return await call(self, seconds, method, *arguments)

    monkeypatch.setattr(RunnerClient, "call", as_if_repeatable)
    outcome = await compare(indexed("y[i] += y[ids[i] % n] + x[i]"), ("+ x[i]", "- -x[i]"))
    assert outcome.verdict == "unverified"
    assert "race on the indices that kopt draws for `ids`" in outcome.reason


async def test_a_shape_at_which_the_original_faults_gives_way_to_another(compare):
    """The trap depends on data, so no trace foresees it."""
    tall_only = """
__global__ void rows(const float* x, float* y, int m, int n) {
    int i = blockIdx.x * 64 + threadIdx.x;
    if (i >= m * n) return;
    if (n > m && x[i] > 0.5f) __trap();
    y[i] = 2 * x[i];
}
void run(const float* x, float* y, int m, int n) { rows<<<(m * n + 63) / 64, 64>>>(x, y, m, n); }
"""
    assert not (await compare(tall_only, ("2 * x[i]", "x[i] + x[i]"))).rejected
    with pytest.raises(InputError, match="itself fails"):
        await compare(tall_only.replace("n > m && ", ""), ("2 * x[i]", "x[i] + x[i]"))


async def test_a_guessed_bound_gives_way_to_a_size(compare):
    """Only some weights reach the check, so a trace does not show the bound."""
    checked = """
__global__ void look_up(const int* ids, const int* weights, int* y, int n, int m) {
    __shared__ int table[1024];
    for (int at = threadIdx.x; at < 1024; at += 64) table[at] = 3 * at;
    __syncthreads();
    int i = blockIdx.x * 64 + threadIdx.x;
    if (i < n && weights[i] % 2 == 0 && ids[i] >= m) __trap();
    for (int at = 0; i < n && at < m; ++at) y[i * m + at] = table[ids[i]];
}
void run(const int* ids, const int* w, int* y, int n, int m) { look_up<<<(n + 63) / 64, 64>>>(ids, w, y, n, m); }
"""
    outcome = await compare(checked, ("3 * at", "at * 3"))
    assert not outcome.rejected, outcome.reason
    assert (await compare(checked, ("table[ids[i]]", "table[ids[i] % 32]"))).verdict == "wrong"
