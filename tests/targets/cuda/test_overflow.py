"""Index overflow that no trial can afford to find by running every vast shape."""

import pytest

from benchmarks.harness import EXAMPLES
from kopt_daemon.core.device import DeviceFacts
from kopt_daemon.core.source import Project, Source
from kopt_daemon.source.declarations.kernels import find_kernels
from kopt_daemon.targets.cuda.candidate import prepare_candidate
from kopt_daemon.targets.cuda.overflow import likeliest_first, narrows_integers, overflow, vast_launches
from kopt_daemon.workload.prepare import prepare
from kopt_daemon.workload.shapes import ShapeSpace

CARD = DeviceFacts(id="0", name="card", arch="sm_90")


def edited(before, after, example="embedding.cu"):
    source = Source(path=f"/gone/{example}", text=(EXAMPLES / example).read_text())
    original = prepare(source, find_kernels(source)[0], Project(), CARD.arch)
    candidate = prepare_candidate(original, source.text.replace(before, after))
    build = original.builds[0]
    return build, candidate.builds[0], vast_launches(ShapeSpace(build, CARD), thorough=True)


def test_a_bound_that_overflows_lets_spare_threads_out():
    assert "past the end" in overflow(*edited("i >= (size_t)tokens", "i >= tokens"), thorough=True)
    assert overflow(*edited("i >= (size_t)tokens", "i >= 1ull * tokens"), thorough=True) is None


def test_a_shape_whose_end_is_left_unwritten_runs_first():
    def first_output(edit):
        first = likeliest_first(*edited("(size_t)blockIdx.x", edit))[0]
        return next(buffer.count for buffer in first.buffers if buffer.name == "out")

    assert first_output("blockIdx.x") > 2**32 > first_output("1ull * blockIdx.x")


def test_an_index_that_wraps_inside_its_buffer_is_traced():
    assert "wrap round to the start of `out`" in overflow(*edited("(size_t)blockIdx.x", "blockIdx.x"), thorough=True)
    reversed_blocks = edited("(size_t)blockIdx.x", "1ull * (gridDim.x - 1 - blockIdx.x)")
    assert overflow(*reversed_blocks, thorough=True) is None


@pytest.mark.parametrize("edit", [("size_t head", "int head"), ("int query", "short query")])
def test_an_overflow_is_traced_past_long_loops(edit):
    original, candidate, launches = edited(*edit, "attention.cu")
    assert narrows_integers(original, candidate)
    assert "traced, not run" in overflow(original, candidate, launches, thorough=True)
