import os

import pytest
import pytest_asyncio
from hypothesis import settings

from benchmarks.harness import open_device
from kopt_daemon.store.store import Store

# A commit passes or fails the same way each time. `--hypothesis-profile default` explores new examples.
settings.register_profile("repeatable", derandomize=True)
settings.load_profile("repeatable")


@pytest.fixture(scope="session", autouse=True)
def _private_state(tmp_path_factory):
    """No test sees the user's store, keys or settings."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KOPT_HOME", str(tmp_path_factory.mktemp("home")))
        for name in list(os.environ):
            if name.startswith(("OPENAI_", "ANTHROPIC_")) or name in ("LLM_PROVIDER", "GPU_IDS", "KOPT_SCHEDULER"):
                patch.delenv(name)
        yield


@pytest_asyncio.fixture(scope="module", loop_scope="module", params=["cpu", pytest.param("0", marks=pytest.mark.gpu)])
async def executor(request):
    async with open_device(request.param) as opened:
        yield opened


@pytest.fixture
async def store(tmp_path):
    store = Store(tmp_path / "store.sqlite")
    yield store
    await store.close()
