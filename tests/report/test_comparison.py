"""Two versions side by side, from real Nsight Compute recordings."""

from kopt_daemon.core.finding import Finding
from kopt_daemon.diagnosis.diagnose import diagnose
from kopt_daemon.report.comparison import compare_versions
from kopt_daemon.service.protocol import KernelReport
from tests.recordings.ncu import recorded


def report(kernel=None, **fields):
    return KernelReport(name="k", line=1, diagnosis=kernel and diagnose(recorded(kernel, "h100")), **fields)


def predicted(code, message=""):
    return Finding(code=code, line=1, severity="warning", message=message, basis="predicted")


def test_the_counters_that_changed_most_come_first():
    found = compare_versions(report("transpose", registers=16), report("transpose_tiled", shared_bytes=4096))
    rows = [(each.label, each.before, each.after) for each in found.figures]
    assert rows[:2] == [("Sectors a global store", "32.0", "4.0"), ("L2 busy", "87%", "30%")]
    assert (found.leading, found.others) == (found.figures[:4], found.figures[4:])
    assert ("Wavefronts a shared access", "–", "16.5") in rows
    assert "Sectors a global load" not in [each.label for each in found.changed]
    assert (found.cured[0].code, found.new[0].code) == ("uncoalesced-access", "bank-conflict")
    assert found.is_measured and found.bottlenecks[0] == "L2-bound"


def test_a_version_is_no_different_from_itself():
    found = compare_versions(report("sgemm"), report("sgemm"))
    assert found.figures and found.remaining and not (found.changed or found.cured or found.new)


def test_a_measurement_is_never_set_beside_a_prediction():
    load, store = predicted("uncoalesced-access", "load"), predicted("uncoalesced-access", "store")
    before = report("transpose", registers=16, findings=(load, store))
    found = compare_versions(before, report(registers=32, findings=(store,)))
    assert (found.is_measured, found.cured, found.remaining, found.new) == (False, [load], [store], [])
    assert [(each.label, each.before, each.after) for each in found.figures] == [("Registers a thread", "16", "32")]
