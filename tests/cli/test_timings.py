"""Baselines and histories. The figures are made up, except in the test that needs a GPU."""

import io
import json

import pytest

from kopt_daemon.cli.documents import write_document
from kopt_daemon.cli.measure import SavedTimings
from kopt_daemon.cli.screen import Screen
from kopt_daemon.core.errors import InputError
from kopt_daemon.core.records import MeasurementRecord, Measurements
from kopt_daemon.service.protocol import FileReport, KernelReport
from tests.store.records import GPU, measurement, timing


def report(device=GPU, **medians):
    kernels = [
        KernelReport(name=name, line=1, results=[timing(median)] if median else [], reason=None if median else "broke")
        for name, median in medians.items()
    ]
    return FileReport(file="/a.cu", kernels=kernels, device=device)


@pytest.fixture
def saved(tmp_path):
    write_document(tmp_path / "baseline.json", report(a=100, b=100))
    return tmp_path / "baseline.json"


@pytest.mark.parametrize(
    ("medians", "allowance", "status", "shown"),
    [
        ({"a": 104, "b": 50, "new": 1}, "5%", 0, "2.00× faster"),
        ({"a": 106, "b": 100}, "5%", 1, "6% slower  failed"),
        ({"a": 106, "b": 100}, None, 0, "6% slower"),
        ({"a": 100, "b": None}, "5%", 1, "b was not timed: broke"),
        ({"a": 100}, "5%", 1, "not timed  failed"),
    ],
)
def test_the_guard(saved, medians, allowance, status, shown):
    answer, output = SavedTimings.load(saved, allowance).judge(report(**medians), whole_file=True), io.StringIO()
    answer.draw(Screen(output))
    assert answer.status == status
    assert shown in output.getvalue()


def test_a_baseline_that_cannot_be_compared_is_refused(saved):
    baseline = SavedTimings.load(saved, "5%")
    assert baseline.shapes() == {"a": "n=8", "b": "n=8"}
    assert baseline.judge(report(a=100), whole_file=False).status == 0
    with pytest.raises(InputError, match="Save a baseline on this GPU"):
        baseline.judge(report(GPU.model_copy(update={"name": "Other"}), a=100), whole_file=True)
    with pytest.raises(InputError, match="no kernel and shape in common"):
        baseline.judge(report(c=100), whole_file=True)
    with pytest.raises(InputError, match="takes a percentage"):
        SavedTimings.load(saved, "0.05")


def test_an_imported_history_finds_its_kernel_under_another_path(kopt):
    file = kopt.example("scale.cu")
    fingerprint = kopt.json("check", file)["kernels"][0]["fingerprint"]
    records = [
        MeasurementRecord(measurement=measurement("/gone.cu", key, median, "scale"), shape_basis="", text_digest="t")
        for key, median in (("old", 2000), (fingerprint, 500))
    ]
    write_document(kopt.folder / "theirs/history/0.json", Measurements(records=records, texts={"t": ""}))
    kopt("import", "theirs")
    assert "500 µs  4.00× faster" in kopt("history", file).stdout
    assert kopt.json("export")["measurements"] == 2


@pytest.mark.gpu
@pytest.mark.counters
def test_bench_profile_history_and_the_guard_on_a_gpu(kopt):
    file, shape = kopt.example("transpose.cu"), {"rows": 4096, "cols": 2048}
    kopt("bench", file, "--shapes", "rows=4096,cols=2048", "--save-baseline", "base.json")
    (kernel,) = kopt.json("profile", file)["kernels"]
    assert (kernel["bound"], kernel["results"][0]["shape"]) == ("memory", shape)
    kopt("bench", file, "--baseline", "base.json", "--fail-slower", "50%")
    baseline = json.loads((kopt.folder / "base.json").read_text())
    baseline["kernels"][0]["results"][0]["median_us"] /= 4
    kopt.write("base.json", json.dumps(baseline))
    kopt("bench", file, "--baseline", "base.json", "--fail-slower", "50%", status=1)
    moved = file.rename(file.with_name("moved.cu"))
    assert len(kopt.json("history", moved)["measurements"]) == 4
