"""What the handlers do around a GPU, with the real compiler and store. A scripted card gives the figures."""

import pytest
import pytest_asyncio

from kopt_daemon.core.errors import InputError
from kopt_daemon.core.finding import Diagnosis, Finding
from kopt_daemon.core.outcome import Outcome
from kopt_daemon.core.settings import Settings
from kopt_daemon.core.shape import WeightedShape
from kopt_daemon.core.source import Source
from kopt_daemon.report.words import series_of
from kopt_daemon.service import protocol
from kopt_daemon.service.handlers import HANDLERS
from kopt_daemon.service.job import Job, Shared
from tests.store.records import GPU, run_record, timing

pytestmark = pytest.mark.asyncio(loop_scope="module")

KERNEL = """__global__ void NAME(float* x, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) x[i] = x[i] * 2.0f;
}
void run_NAME(float* x, int n) { NAME<<<(n + 127) / 128, 128>>>(x, n); }
"""


class ScriptedCard:
    """Stands for the executors, their one device, and the client's connection."""

    facts = GPU

    def __init__(self, shared, cpu):
        self._shared, self._cpu, self.work = shared, cpu, []
        self.store = shared.store

    def __getattr__(self, name):
        return getattr(self._cpu, name)

    async def get(self, _device):
        return self

    def notify(self, _method, _params):
        pass

    async def choose_shapes(self, prepared):
        return prepared.builds[0].plan.shapes or (WeightedShape(shape={"n": 4096}),)

    async def bench(self, _prepared, shapes):
        self.work.append("bench")
        return tuple(timing(1.0, **shape) for shape in shapes)

    async def profile(self, prepared, measured, _publish):
        self.work.append("profile")
        finding = Finding(code="at-limit", line=prepared.kernel.line + 2, severity="info", message="", basis="measured")
        return Diagnosis(shape=measured.shape, bound="memory", label="", summary="", findings=(finding,))

    async def call(self, request):
        return await HANDLERS[type(request)](request, Job(self._shared, self, 1))

    async def ask(self, kind, path, text, **fields):
        return await self.call(kind(source=Source(path=str(path), text=text), settings=Settings(), **fields))


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def card():
    shared = Shared()
    real = shared.executors
    shared.executors = card = ScriptedCard(shared, await real.get("cpu"))
    yield card
    shared.executors = real
    await shared.close()


@pytest.fixture
def file(tmp_path, card):
    card.work.clear()
    return tmp_path / "a.cu"


async def test_the_last_shapes_are_kept_until_the_annotated_ones_change(card, file):
    async def shapes(text, typed=None):
        report = await card.ask(protocol.BenchRequest, file, text, shapes=typed)
        return [result.shape["n"] for result in report.kernels[0].results]

    text = KERNEL.replace("NAME", "shaped")
    assert await shapes(text) == [4096]
    assert await shapes(text, "n=10;n=20") == [10, 20]
    assert await shapes(text.replace("2.0f", "3.0f")) == [10, 20]
    assert await shapes("// kopt: assume n % 8 == 0\n" + text) == [4096]
    assert await shapes("// kopt: shapes n=64\n" + text) == [64]


async def test_a_kernel_that_only_moved_costs_no_gpu_time(card, file):
    text = KERNEL.replace("NAME", "moved")
    await card.ask(protocol.ProfileRequest, file, text, reuse=True)
    elsewhere = file.with_name("b.cu")
    (kernel,) = (await card.ask(protocol.ProfileRequest, elsewhere, "// new\n\n" + text, reuse=True)).kernels
    assert card.work == ["bench", "profile"]
    assert (kernel.bound, [finding.line for finding in kernel.findings]) == ("memory", [5])

    await card.ask(protocol.BenchRequest, elsewhere, text.replace("2.0f", "3.0f"), reuse=True)
    history = await card.call(protocol.HistoryRequest(file=str(elsewhere)))
    assert [each.file for each in history.measurements] == [str(elsewhere)] * 2
    assert (await card.call(protocol.HistoryRequest(file=str(elsewhere), limit=1))).truncated


async def test_one_kernels_trouble_does_not_stop_the_others(card, file):
    text = KERNEL.replace("NAME", "broken").replace("2.0f", "oops") + KERNEL.replace("NAME", "sound")
    broken, sound = (await card.ask(protocol.BenchRequest, file, text)).kernels
    assert "oops" in broken.reason
    assert (broken.results, len(sound.results), sound.reason) == ((), 1, None)
    with pytest.raises(InputError, match="oops"):
        await card.ask(protocol.BenchRequest, file, text, kernel="broken")


async def test_a_version_is_not_restored_under_a_launch_that_has_changed_elsewhere(card, tmp_path):
    file, runner = tmp_path / "k.cuh", tmp_path / "run.cu"
    text = "__global__ void apart(float* x) { x[blockIdx.x * 32 + threadIdx.x] = 1; }\n"
    file.write_text(text)
    runner.write_text('#include "k.cuh"\nvoid run(float* x, int n) { apart<<<n, 32>>>(x); }\n')
    (first,) = (await card.ask(protocol.BenchRequest, file, text)).kernels
    edited = text.replace("32", "64")
    assert (await card.ask(protocol.RestoreRequest, file, edited, fingerprint=first.fingerprint)).after == text
    runner.write_text(runner.read_text().replace("32", "64"))
    with pytest.raises(InputError, match=r"run\.cu or a header has changed"):
        await card.ask(protocol.RestoreRequest, file, edited, fingerprint=first.fingerprint)


async def test_an_edit_is_reviewed_against_the_last_version_and_can_be_undone(card, file):
    text, neighbour = KERNEL.replace("NAME", "edited"), KERNEL.replace("NAME", "neighbour")
    (first,) = (await card.ask(protocol.BenchRequest, file, text)).kernels
    assert (await card.ask(protocol.ReviewEditRequest, file, text)).outcome is None

    edited = text.replace("2.0f", "3.0f") + neighbour
    await card.ask(protocol.BenchRequest, file, edited, kernel="edited")
    assert (await card.ask(protocol.ReviewEditRequest, file, edited, kernel="edited")).outcome.verdict == "wrong"
    tidied = edited.replace("x[i] * 3.0f", "3.0f * x[i]")
    review = await card.ask(protocol.ReviewEditRequest, file, tidied, kernel="edited", since=first.fingerprint)
    assert review.outcome.verdict == "wrong"
    change = await card.ask(protocol.RestoreRequest, file, edited, kernel="edited", fingerprint=first.fingerprint)
    assert change.after == text + neighbour
    with pytest.raises(InputError, match="holds no version"):
        await card.ask(protocol.RestoreRequest, file, text, fingerprint="unknown")


async def test_a_kernel_of_an_applied_operator_claims_no_gain_by_itself(card, file):
    async def measured(text):
        return (await card.ask(protocol.BenchRequest, file, text)).kernels[0]

    text = KERNEL.replace("NAME", "part")
    split = text.replace("x[i] * 2.0f", "x[i] + x[i]") + "__global__ void rest() {}\n"
    await measured(text)
    applied = (await card.ask(protocol.CheckRequest, file, split)).kernels[0].fingerprint
    record = run_record("operator", ("user", "before"), ("model", applied))
    version = record.versions[1].model_copy(
        update={"outcome": Outcome(verdict="faster", reason="", steps=("part", "rest"))}
    )
    await card.store.save_record(record.model_copy(update={"versions": (record.versions[0], version)}))
    assert "replaced by part, rest" in (await measured(split)).results[0].notes[0]
    assert (await measured(split.replace("x[i] + x[i]", "2 * x[i]"))).results[0].part_of == ("part", "rest")
    await measured(text)
    (series,) = series_of([each.measurement for each in await card.store.history(str(file), "part", 9)])
    assert [each.change for each in series.points[1:]] == [
        "now part of an operator",
        "within noise",
        "was part of an operator",
    ]
