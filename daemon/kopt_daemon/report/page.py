"""One kernel on one page: static HTML with no script, for the editor's panel and for `kopt show --html`."""

import base64
import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from pathlib import PurePath

from jinja2 import Environment, PackageLoader, StrictUndefined

from kopt_daemon.core.events import Tried
from kopt_daemon.core.finding import Diagnosis
from kopt_daemon.core.outcome import Timing
from kopt_daemon.core.records import RunRecord
from kopt_daemon.core.run import Measurement, Offer, Usage
from kopt_daemon.core.shape import format_shape
from kopt_daemon.core.wording import format_latency
from kopt_daemon.diagnosis.text import describe_headroom
from kopt_daemon.report import charts, words
from kopt_daemon.report.comparison import BeforeAndAfter, compare_versions
from kopt_daemon.report.results import UnverifiedTrial, unverified_trials
from kopt_daemon.report.words import series_of
from kopt_daemon.service.protocol import KernelReport

LISTED_TRIALS = 8
LISTED_STEPS = 12
LISTED_UNVERIFIED = 3


@dataclass(frozen=True)
class KernelEdit:
    """One kernel's part of a program's patch."""

    kernel: str
    offer: Offer
    comparison: BeforeAndAfter | None
    speedup: float | None
    """Inside the program, where that was measured."""


@dataclass(frozen=True)
class Page:
    """A section is left out where its data is missing."""

    kernel: str
    file: str
    headline: str
    notes: Sequence[str] = ()
    timings: Sequence[Timing] = ()
    device: str = ""
    diagnosis: Diagnosis | None = None
    history: Sequence[Measurement] = ()
    status: str = ""
    """What is going on, or waits for the user."""
    search_notes: Sequence[str] | None = None
    """How the search ended, and what went wrong. None where there was no search."""
    hint: str = ""
    steps: Sequence[str] = ()
    is_searching: bool = False
    """Only then is the last step shown as the present one."""
    usage: Usage = field(default_factory=Usage)
    trials: Sequence[Tried] = ()
    unverified: Sequence[UnverifiedTrial] = ()
    offer: Offer | None = None
    offer_title: str = "Result"
    comparison: BeforeAndAfter | None = None
    edits: Sequence[KernelEdit] = ()


def render_page(page: Page) -> str:
    style = files(__package__).joinpath("templates", "page.css").read_text(encoding="utf-8")
    template = _templates().get_template("page.html")
    return template.render(
        page=page,
        style=style,
        style_hash=base64.b64encode(hashlib.sha256(style.encode()).digest()).decode(),
        all_series=series_of(page.history),
        verdicts=Counter(trial.verdict for trial in page.trials).most_common(),
        changed_files=[each.path for each in (page.offer.changes if page.offer else ()) if each.before != each.after],
        latest_steps=page.steps[: -LISTED_STEPS - 1 : -1],
        latest_unverified=page.unverified[: -LISTED_UNVERIFIED - 1 : -1],
        latest_trials=page.trials[: -LISTED_TRIALS - 1 : -1],
    )


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader("kopt_daemon.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals["charts"] = charts
    templates.filters.update(
        latency=format_latency,
        spread=words.format_spread,
        change=words.format_change,
        result=words.format_trial,
        verdict=words.format_verdict,
        timing_notes=words.timing_notes,
        why_title=words.why_title,
        shapes=words.describe_shapes,
        coverage=words.describe_coverage,
        file_name=lambda path: PurePath(path).name,
        headroom=describe_headroom,
        shape=format_shape,
        percent="{:.0%}".format,
        times="{:.2f}×".format,
    )
    return templates


def page_of_run(record: RunRecord, history: Sequence[Measurement]) -> Page:
    """The roofline is the original's; the result's table has both versions' latency at each shape."""
    run, diagnosis = record.run, record.versions[0].diagnosis
    if len({measurement.signature for measurement in history}) > 1:
        # Overloads share a name, so only the one that this run's versions belong to is kept.
        fingerprints = {version.fingerprint for version in record.versions}
        signatures = {item.signature for item in history if item.fingerprint in fingerprints}
        history = [item for item in history if item.signature in signatures]
    trials = [Tried.of(run.run_id, each, each.outcome) for each in record.versions[1:] if each.outcome]
    best = record.versions[run.offer.version].diagnosis if run.offer else None
    reports = (KernelReport(name=run.kernel, line=1, diagnosis=each) for each in (diagnosis, best))
    return Page(
        kernel=run.kernel,
        file=PurePath(run.file).name,
        headline=f"Run {run.run_id} on {run.device.name}",
        notes=[*([f"Before: {diagnosis.summary}"] if diagnosis else []), *run.notes],
        diagnosis=diagnosis,
        history=history,
        search_notes=[run.reason],
        hint=run.hint,
        usage=run.usage,
        trials=trials,
        unverified=unverified_trials(record),
        offer=run.offer,
        offer_title="Best so far" if run.status == "running" else "Result",
        comparison=compare_versions(*reports) if diagnosis and best else None,
    )
