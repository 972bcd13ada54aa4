import os

import pytest


@pytest.fixture(scope="session", autouse=True)
def _private_state(tmp_path_factory):
    """No test sees the user's store, keys or settings."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KOPT_HOME", str(tmp_path_factory.mktemp("home")))
        for name in list(os.environ):
            if name.startswith(("OPENAI_", "ANTHROPIC_")) or name in ("LLM_PROVIDER", "GPU_IDS", "KOPT_SCHEDULER"):
                patch.delenv(name)
        yield
