import pytest
import pytest_asyncio

from benchmarks.harness import judge, open_device, prepare
from kopt_daemon.model.outcome import GateOptions
from kopt_daemon.source.shapes import parse_shapes


@pytest_asyncio.fixture(scope="module", loop_scope="module", params=["cpu", pytest.param("0", marks=pytest.mark.gpu)])
async def executor(request):
    async with open_device(request.param) as opened:
        yield opened


@pytest.fixture
def compare(executor, tmp_path):
    """Judges `original` with each (old, new) replacement made in it."""

    async def run(original, *edits, shapes=None, sanitizer=False):
        path = tmp_path / "kernel.cu"
        path.write_text(original)
        prepared = await prepare(executor, path)
        assert prepared.builds, prepared.reason
        candidate = original
        for old, new in edits:
            assert old in candidate
            candidate = candidate.replace(old, new)
        timed = parse_shapes(shapes, prepared.builds[0].plan.dimensions) if shapes else ()
        return await judge(executor, prepared, candidate, GateOptions(shapes=timed, sanitizer=sanitizer))

    return run
