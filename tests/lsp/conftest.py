import pytest

from tests.lsp.editor import kopt


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """One daemon serves a module's tests."""
    folder = tmp_path_factory.mktemp("home")
    yield folder
    kopt(folder, "daemon", "stop")
