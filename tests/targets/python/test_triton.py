"""Originals that are Triton kernels themselves, and autotuned candidates."""

import pytest

from tests.targets.python.test_gate import judge_functions, needs_triton

pytestmark = [pytest.mark.asyncio(loop_scope="module"), needs_triton]
on_cpu = pytest.mark.parametrize("executor", ["cpu"], indirect=True)
KERNELS = """
import triton, triton.language as tl
@triton.jit
def twice(x, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, 2 * tl.load(x + at, at < n), at < n)
@triton.jit
def top(x, y, BLOCK: tl.constexpr):
    tl.store(y, tl.max(tl.load(x + tl.arange(0, BLOCK))))
def doubled(x, blocks, limit, make=torch.empty_like):
    y = make(x := x.contiguous())
    twice[(blocks,)](x, y, limit, BLOCK=256)
    return y
def masked(x): return doubled(x, triton.cdiv(len(x), 256), len(x))
def unmasked(x): return doubled(x, triton.cdiv(len(x), 256), 1 << 30)
def whole_tiles(x): return doubled(x, len(x) // 256, len(x))
def zero_tail(x): return doubled(x, len(x) // 256, len(x), torch.zeros_like)
def overread(x):
    assert len(x)
    top[(1,)](x.contiguous(), y := x.new_empty(1), BLOCK=triton.next_power_of_2(len(x)))
    return y
"""


async def test_a_tail_is_required_of_a_rewrite_of_a_kernel(executor, tmp_path):
    text = f"{KERNELS}def old(x): return masked(x)\ndef new(x): return whole_tiles(x)"
    outcome = await judge_functions(executor, tmp_path, text, "N=1024")
    assert outcome.verdict == "wrong" and "no tile divides" in outcome.reason, outcome.reason


@on_cpu
@pytest.mark.parametrize("old", ["unmasked", "whole_tiles", "zero_tail", "overread"])
async def test_an_old_kernel_with_no_tail_sets_no_ragged_size(executor, tmp_path, old):
    new = "overread(x)" if old == "overread" else "masked(x)"
    text = f"{KERNELS}def old(x): return {old}(x)\ndef new(x): return {new}"
    outcome = await judge_functions(executor, tmp_path, text, "N=1024")
    assert not outcome.rejected and "ragged" not in outcome.checks[0].detail, outcome.reason


LOOKUP = """
import triton, triton.language as tl
@triton.jit
def pick(table, ids, y, n, least):
    row = tl.load(ids + tl.arange(0, 64), tl.arange(0, 64) < n, 0)
    tl.store(y + tl.arange(0, 64), tl.load(table + row, row >= least, 0.0), tl.arange(0, 64) < n)
def picked(table, ids, least):
    pick[(1,)](table.contiguous(), ids.contiguous(), y := table.new_empty(len(ids)), len(ids), least)
    return y
def get_inputs(N): return torch.randn(N), torch.randint(N, [64])
"""


@on_cpu
@pytest.mark.parametrize(("least", "rejected"), [(0, True), (-999, False)])
async def test_an_old_kernel_gets_negative_indices_only_if_it_masks_them(executor, tmp_path, least, rejected):
    text = f"{LOOKUP}def old(x, t): return picked(x, t, {least})\ndef new(x, t): return x[t]"
    outcome = await judge_functions(executor, tmp_path, text, "N=40")
    assert (outcome.rejected, "among the integers" in outcome.reason) == (rejected, rejected), outcome.reason


TUNED = """
@triton.autotune([triton.Config(dict(BLOCK=block)) for block in (256, 128, 512)], key=[])
@triton.jit
def tuned(x, y, n, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK >= {least})
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, 2 * tl.load(x + at, at < n), at < n)
def old(x): return 2 * x
def new(x):
    tuned[(triton.cdiv(len(x), 256),)](x := x.contiguous(), y := torch.empty_like(x), len(x))
    return y
"""


async def test_a_configuration_that_cannot_launch_is_left_out(executor, tmp_path):
    outcome = await judge_functions(executor, tmp_path, KERNELS + TUNED.format(least=256), "N=1024")
    assert not outcome.rejected, outcome.reason


@on_cpu
async def test_every_configuration_must_be_right(executor, tmp_path):
    outcome = await judge_functions(executor, tmp_path, KERNELS + TUNED.format(least=1), "N=1024")
    assert outcome.verdict == "wrong" and "configuration 2 of 3" in outcome.reason, outcome.reason
