import gc
import os

import pytest
import pytest_asyncio
from hypothesis import settings

from benchmarks.harness import judge, open_device, prepare
from kopt_daemon.core.outcome import GateOptions
from kopt_daemon.service.setting_layers import SETTING_NAMES
from kopt_daemon.store.store import Store
from kopt_daemon.targets.cuda.cases import generators
from kopt_daemon.workload.dimensions import given_shapes
from tests.startup import sitecustomize
from tests.support import Kopt, private_kopt

# A commit passes or fails the same way each time. `--hypothesis-profile default` explores new examples.
settings.register_profile("repeatable", derandomize=True)
settings.load_profile("repeatable")


@pytest.fixture(scope="session", autouse=True)
def _private_state(tmp_path_factory):
    """No test sees the user's store, keys or settings."""
    with pytest.MonkeyPatch.context() as patch:
        # Tests must still take turns with whoever shares the card.
        for name in set(os.environ) - {"KOPT_LOCK_DIR"}:
            if SETTING_NAMES.fullmatch(name) or name.startswith(("OPENAI_", "ANTHROPIC_")):
                patch.delenv(name)
        patch.setenv("KOPT_HOME", str(tmp_path_factory.mktemp("home")))
        startup = tmp_path_factory.mktemp("startup")
        (startup / "sitecustomize.py").write_text(sitecustomize.source(os.environ["KOPT_HOME"]))
        patch.setenv("PYTHONPATH", str(startup), prepend=os.pathsep)
        yield


def pytest_collection_finish():
    """The collector would walk every test and all that it imports, again and again."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="module")
def short_gate():
    """For a module whose subject is not long inputs. On a GPU it changes nothing."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(generators, "GENERATORS", sitecustomize.without_long_sizes(generators))
        yield


@pytest.fixture(scope="module")
def shared_kopt(tmp_path_factory):
    with private_kopt(tmp_path_factory.mktemp("kopt")) as runner:
        yield runner


@pytest.fixture
def kopt(shared_kopt, tmp_path):
    """An empty folder for each test, and one warm daemon for each module."""
    return Kopt(shared_kopt.home, tmp_path)


@pytest_asyncio.fixture(scope="module", loop_scope="module", params=["cpu", pytest.param("0", marks=pytest.mark.gpu)])
async def executor(request, tmp_path_factory):
    """Parallel workers share the card here. Tests that open it themselves still take turns."""
    with pytest.MonkeyPatch.context() as patch:
        if "PYTEST_XDIST_WORKER" in os.environ:
            patch.setenv("KOPT_LOCK_DIR", str(tmp_path_factory.mktemp("locks")))
        async with open_device(request.param) as opened:
            yield opened


@pytest.fixture
async def store(tmp_path):
    store = Store(tmp_path / "store.sqlite")
    yield store
    await store.close()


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
        timed = given_shapes(prepared.builds[0].plan, shapes) if shapes else ()
        return await judge(executor, prepared, candidate, GateOptions(shapes=timed, sanitizer=sanitizer))

    return run
