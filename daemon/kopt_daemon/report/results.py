"""What is derived from stored runs: a record of each experiment, and the score of a folder of problems."""

import statistics
from collections.abc import Sequence
from pathlib import PurePath

from kopt_daemon.core.base import Frozen
from kopt_daemon.core.outcome import REJECTIONS, Timing, Verdict
from kopt_daemon.core.records import RunRecord
from kopt_daemon.core.run import Version
from kopt_daemon.source.text.tokens import split_lines


class Experiment(Frozen):
    trial: int | None = None
    parent: int | None = None
    changed: str | None = None
    configuration: dict[str, str] = {}
    device: str | None = None
    versions: dict[str, str | None] = {"kopt": None, "toolkit": None, "driver": None}
    flags: tuple[str, ...] = ()
    verdict: Verdict | None = None
    reason: str | None = None
    speedup: float | None = None
    samples: tuple[Timing, ...] = ()
    """For each shape: how many samples were taken, their median and its interval."""
    bottleneck: str | None = None
    """None unless this version was profiled, which only the original and the leaders are."""


def experiments(record: RunRecord) -> list[Experiment]:
    return [_experiment(record, version) for version in record.versions[1:]]


def _experiment(record: RunRecord, version: Version) -> Experiment:
    outcome = version.outcome
    device = (outcome and outcome.device) or record.run.device
    said = outcome.model_dump(include={"verdict", "reason", "speedup", "flags"}) if outcome else {}
    return Experiment(
        trial=version.number,
        parent=version.parent,
        changed=version.method,
        configuration=version.parameters,
        device=f"{device.name} ({device.arch})",
        versions={"kopt": record.run.kopt_version, "toolkit": device.toolkit or None, "driver": device.driver or None},
        samples=tuple(shape.candidate for shape in outcome.shapes) if outcome else (),
        bottleneck=version.diagnosis.label if version.diagnosis else None,
        **said,
    )


class UnreachedLine(Frozen):
    file: str
    number: int
    code: str
    why: str


class UnverifiedTrial(Frozen):
    version: int
    method: str
    lines: tuple[UnreachedLine, ...]
    """The changed lines that never ran."""


def unverified_trials(record: RunRecord) -> list[UnverifiedTrial]:
    trials = []
    for version in record.versions:
        if version.outcome and version.outcome.verdict == "unverified" and version.outcome.coverage:
            lines = []
            for missed in version.outcome.coverage.missed:
                source = (record.versions[0] if missed.of_original else version).source(record.run.file)
                texts = {PurePath(each.path).name: each.text for each in source.views()}
                code = "".join(split_lines(texts.get(PurePath(missed.file).name, ""))[missed.line - 1 : missed.line])
                lines.append(UnreachedLine(file=missed.file, number=missed.line, code=code.strip(), why=missed.why))
            trials.append(UnverifiedTrial(version=version.number, method=version.method, lines=tuple(lines)))
    return trials


class ProblemResult(Frozen):
    file: str
    run_id: str | None = None
    status: str = "failed"
    verdict: Verdict | None = None
    """Of the best candidate, which may be slower, or wrong. None if there was none."""
    reason: str = ""
    speedup: float | None = None
    speedup_over_compiled: float | None = None
    eager_us: float | None = None
    candidate_us: float | None = None
    """Both at the last timed shape."""
    output: str | None = None

    @property
    def is_right(self) -> bool:
        return self.verdict not in (None, *REJECTIONS)


def result_of(record: RunRecord, output: str | None) -> ProblemResult:
    run = record.run
    outcomes = [each.outcome for each in record.versions if each.outcome and not each.outcome.screening]
    here = [each for each in reversed(outcomes) if not each.device or each.device.name == run.device.name]
    best = max(here, key=lambda each: (not each.rejected, each.speedup or 0), default=None)
    best = run.offer.outcome if run.offer else best
    reason = " ".join((*run.notes, run.reason))
    result = ProblemResult(file=run.file, run_id=run.run_id, status=run.status, reason=reason, output=output)
    if best is None:
        return result
    found = best.model_dump(include={"verdict", "speedup", "speedup_over_compiled"})
    if best.rejected and run.status == "done":
        found["reason"] = best.reason
    elif best.shapes:
        found |= {"eager_us": best.shapes[-1].original.median_us, "candidate_us": best.shapes[-1].candidate.median_us}
    return result.model_copy(update=found)


def fast_p(results: Sequence[ProblemResult], p: float) -> float:
    """The share of all problems that are right and more than p times faster. A gain within the noise is none."""
    if p == 0:
        return sum(each.is_right for each in results) / len(results)
    return sum((each.speedup or 0) > p and (p < 1 or each.verdict == "faster") for each in results) / len(results)


def median_speedup(results: Sequence[ProblemResult], over_compiled: bool = False) -> float | None:
    """Over the problems that are right and were timed."""
    speedups = (each.speedup_over_compiled if over_compiled else each.speedup for each in results if each.is_right)
    timed = [speedup for speedup in speedups if speedup]
    return statistics.median(timed) if timed else None
