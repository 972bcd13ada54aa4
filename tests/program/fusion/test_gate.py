"""The gate, with an original that is a row of launches, memsets and copies."""

import pytest

from benchmarks.harness import judge
from kopt_daemon.core.outcome import GateOptions
from tests.program.fusion.made import PAIRS, TWICE, stand_in_of

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.usefixtures("short_gate")]

INDEX = "int i = blockIdx.x * blockDim.x + threadIdx.x; if (i >= n) return;"
RECOMPUTED = "out[i] = 2.0f * x[i] + 2.0f * x[(i + 1) % n];"
EITHER = "out[i] = 2.0f * x[i] + (a == b ? a : b);"


async def judged(executor, stand_in, *bodies):
    source, kernel = stand_in.source(stand_in.definition())
    original = await executor.prepare(source, kernel, kernel.project.model_copy(update={"sequence": stand_in.sequence}))
    assert original.builds, original.reason
    texts = (stand_in.source(f"{stand_in.heading()} {{ {INDEX} {body} }}")[0].text for body in bodies)
    return [await judge(executor, original, text, GateOptions(shapes=(), sanitizer=False)) for text in texts]


async def test_launches_of_two_geometries_may_become_one_that_needs_no_barrier(executor, tmp_path):
    racing = "y[i] = 2.0f * x[i]; __syncthreads(); out[i] = y[i] + y[(i + 1) % n];"
    stale = "out[i] = y[i] + y[(i + 1) % n];"
    right = [RECOMPUTED] * executor.facts.is_gpu  # On the CPU device, test_command.py has it pass.
    outcomes = await judged(executor, stand_in_of(tmp_path, TWICE, PAIRS), racing, stale, *right)
    assert [each.verdict for each in outcomes[:2]] == ["wrong", "wrong"]
    assert not any(each.rejected for each in outcomes[2:]), outcomes[-1].reason


@pytest.mark.parametrize(
    ("statements", "edits", "body"),
    [
        ((TWICE, PAIRS), [("cudaFree(middle);", "dump(middle);")], RECOMPUTED),
        (
            (TWICE, PAIRS),
            [("y[i] = 2.0f * x[i]", "y[i] += x[i]")],
            "out[i] = y[i] + x[i] + y[(i + 1) % n] + x[(i + 1) % n];",
        ),
        (("cudaMemset(middle, 0, bytes + 4);", TWICE), [("cudaFree(middle);", "dump(middle);")], "y[i] = 2.0f * x[i];"),
        ((TWICE, "cudaMemcpy(out, middle, bytes, cudaMemcpyDeviceToDevice);"), (), "target[i] = x[i];"),
        ((TWICE, PAIRS), (), "y[i] = 2.0f * x[i]; float a = y[(i + 1) % n], b = 2.0f * x[(i + 1) % n]; " + EITHER),
    ],
    ids=[
        "a seen intermediate",
        "scratch that carries a sum",
        "a memset's tail",
        "a copy",
        "a race that changes no result",
    ],
)
async def test_all_that_the_program_can_see_is_compared(executor, tmp_path, statements, edits, body):
    (outcome,) = await judged(executor, stand_in_of(tmp_path, *statements, edits=edits), body)
    assert outcome.verdict == "wrong", outcome.reason
