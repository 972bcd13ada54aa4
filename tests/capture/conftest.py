import pytest
import pytest_asyncio

from benchmarks.harness import open_device


@pytest_asyncio.fixture(scope="module", loop_scope="module", params=["cpu", pytest.param("0", marks=pytest.mark.gpu)])
async def executor(request):
    async with open_device(request.param) as opened:
        yield opened


@pytest.fixture
def write(tmp_path):
    def write_file(text, name="kernel.cu"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write_file
