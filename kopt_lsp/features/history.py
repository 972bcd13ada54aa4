"""A kernel's earlier versions: loading them, listing them, and bringing one back."""

from collections import Counter, defaultdict

from lsprotocol import types

from kopt_daemon.core.errors import InputError
from kopt_daemon.core.records import latest_batch
from kopt_daemon.core.wording import format_latency
from kopt_daemon.report.words import Point, series_of
from kopt_daemon.service.protocol import HistoryRequest, RestoreRequest, StoredDiagnosisRequest
from kopt_daemon.source.declarations.kernels import signature
from kopt_lsp import commands, editing
from kopt_lsp.requests import target
from kopt_lsp.server import KoptServer
from kopt_lsp.snapshot import Learned
from kopt_lsp.state import Document, Timed
from kopt_lsp.view import KernelView, views

SHOWN_VERSIONS = 8


def register(server: KoptServer) -> None:
    commands.on_command(server, commands.HISTORY, _show)
    commands.on_command(server, commands.RESTORE, _restore)


async def load_history(server: KoptServer, document: Document, name: str | None = None) -> None:
    history = await server.daemon.call(HistoryRequest(file=document.snapshot.source.path, kernel=name))
    by_signature, by_name = defaultdict(list), defaultdict(list)
    for measurement in history.measurements:
        by_signature[measurement.signature].append(measurement)
        by_name[measurement.kernel].append(measurement)
    namesakes = Counter(view.site.kernel.name for view in views(document))
    for view in views(document):
        if name in (None, (kernel := view.site.kernel).name):
            # A kernel with no overload keeps its history when its parameters change.
            own = by_signature[signature(kernel)] if namesakes[kernel.name] > 1 else by_name[kernel.name]
            view.state.history = tuple(own)
    server.changed(document)


async def recall(server: KoptServer, document: Document) -> None:
    """Shows what a GPU measured for this very code, on a machine that has none: the store may hold an import."""
    for view in views(document):
        report = view.state.report
        twins = [item for item in view.state.history if report and item.fingerprint == report.value.fingerprint]
        if report is None or not twins:
            if view.timed:
                view.state.timed = view.state.diagnosis = None
            continue
        latest = latest_batch(twins)
        slowest = max(latest, key=lambda item: item.timing.median_us)
        timed = Timed(tuple(item.timing for item in latest), slowest.device, slowest.fingerprint, recalled=True)
        request = StoredDiagnosisRequest(source=report.site.source, measurement=slowest)
        diagnosis = (await server.daemon.call(request)).diagnosis
        view.state.timed = Learned(report.site, timed)
        view.state.diagnosis = Learned(report.site, diagnosis) if diagnosis else None
    server.changed(document)


def other_versions(view: KernelView) -> list[Point]:
    """Newest first, each once, without the version that is in the buffer."""
    points: dict[str, Point] = {}
    for series in series_of(view.state.history):
        for point in reversed(series.points):
            points.setdefault(point.measurement.fingerprint, point)
    present = view.report.fingerprint if view.report else None
    return sorted((point for key, point in points.items() if key != present), key=lambda point: -point.version)


def describe_version(point: Point) -> str:
    return f"v{point.version} ({format_latency(point.latency)}, by the {point.measurement.author})"


async def _show(server: KoptServer, document: Document, view: KernelView) -> None:
    name = view.site.kernel.name
    if server.options.reviews_offers:
        server.protocol.notify("kopt/showPanel", {"uri": document.snapshot.uri, "kernel": view.site.id})
        return
    all_series = series_of(view.state.history)
    if not all_series:
        server.tell(f"{name} has not been timed yet. Its history starts with the first save on a machine with a GPU.")
        return
    latest = all_series[0]
    steps = " → ".join(f"v{point.version} {format_latency(point.latency)}" for point in latest.points[-SHOWN_VERSIONS:])
    server.tell(f"{name} at {latest.title}: {latest.sparkline[-SHOWN_VERSIONS:]} {steps}")


async def _restore(server: KoptServer, document: Document, view: KernelView, fingerprint: str) -> None:
    name = view.site.kernel.name
    change = await server.daemon.call(RestoreRequest(**target(server, view.site), fingerprint=fingerprint))
    rewrites = editing.rebased(server, [change], name)
    if rewrites is None:
        raise InputError(f"{name} was edited while its earlier version was fetched. Restore it again.")
    if change.before == change.after:
        server.tell(f"That version of {name} is the one in the file.", types.MessageType.Info)
    else:
        await editing.apply(server, document, rewrites, f"Restore {name}")
