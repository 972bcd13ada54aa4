import pytest

from tests.support import Kopt, private_kopt


@pytest.fixture(scope="module")
def shared_kopt(tmp_path_factory):
    with private_kopt(tmp_path_factory.mktemp("cli")) as runner:
        yield runner


@pytest.fixture
def kopt(shared_kopt, tmp_path):
    """An empty folder for each test, and one warm daemon for each module."""
    return Kopt(shared_kopt.home, tmp_path)
