import pytest

from tests.support import Kopt, private_kopt


@pytest.fixture(scope="module")
def shared_kopt(tmp_path_factory):
    with private_kopt(tmp_path_factory.mktemp("python")) as runner:
        yield runner


@pytest.fixture
def kopt(shared_kopt, tmp_path):
    """One daemon for each module, since its first Python job imports torch."""
    return Kopt(shared_kopt.home, tmp_path)
