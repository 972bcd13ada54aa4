"""Finds out why a result is faster: it checks the original and the result, and on a GPU profiles both."""

from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial

from kopt_daemon.core.errors import KoptError
from kopt_daemon.core.outcome import Timing
from kopt_daemon.core.run import Measurement, Offer, Run
from kopt_daemon.core.settings import Settings
from kopt_daemon.core.source import Kernel, Source
from kopt_daemon.service.protocol import (
    CheckRequest,
    DeviceRequest,
    DiagnoseRequest,
    KernelReport,
    StoredDiagnosisRequest,
)
from kopt_daemon.source.declarations.kernels import counterpart, select_kernels
from kopt_lsp.requests import KernelAddress, settings_for
from kopt_lsp.server import KoptServer
from kopt_lsp.snapshot import KernelSite
from kopt_lsp.state import Document, KernelState, Reports, Result
from kopt_lsp.view import KernelView


def explain_soon(server: KoptServer, document: Document, site: KernelSite) -> None:
    server.start_pass(document, f"explain {site.id}", partial(_predict, server, document, site))


def lacks_counters(server: KoptServer, view: KernelView) -> bool:
    """Whether it has a result that this GPU timed, and that has yet to be profiled."""
    result, device = view.result, server.device
    return bool(result and device and _can_gain_counters(result.offer, result.reports, device.name))


async def profile_result(server: KoptServer, _document: Document, view: KernelView) -> None:
    if (result := view.state.result) and _timings(result.offer):
        with suppress(KoptError):  # The predicted comparison stands.
            _keep(view.state, result, await _profiled(server, result.offer, _versions_at(server, view.site, result)))


def explain_program_soon(server: KoptServer) -> None:
    """Explains each edit of the program's patch. The review does not wait for that."""

    async def explain() -> None:
        edits = [(run, run.offer) for run in state.edits if run.offer]
        for run, offer in edits:
            with suppress(KoptError):  # The patch stands without its explanation.
                state.reports[run.run_id] = await _recalled(server, offer, _versions_in(server, run, offer))
                server.program_changed()
        for run, offer in edits if server.options.measure == "profile" else ():
            with suppress(KoptError):
                versions = _versions_in(server, run, offer)
                device = await server.daemon.call(DeviceRequest(settings=versions[0]["settings"]))
                if _can_gain_counters(offer, state.reports.get(run.run_id), device.name):
                    state.profiled = run.kernel
                    server.program_changed()
                    state.reports[run.run_id] = await _profiled(server, offer, versions)
            state.profiled = ""
            server.program_changed()

    state = server.program
    state.stop_explaining()
    state.reports, state.explaining = {}, server.spawn(explain())


def sources_of(offer: Offer) -> tuple[Source, Source]:
    """The original and the result, each with the other files that use the kernel."""
    original, *others = (Source(path=each.path, text=each.before) for each in offer.changes)
    edited, *edited_others = (Source(path=each.path, text=each.after) for each in offer.changes)
    original = original.model_copy(update={"others": tuple(others)})
    return original, original.edited(edited.text, edited_others)


async def _predict(server: KoptServer, document: Document, site: KernelSite) -> None:
    state = document.kernels[site.id]
    if (result := state.result) and result.reports is None:
        with suppress(KoptError):  # The result stands without its explanation.
            reports = await _recalled(server, result.offer, _versions_at(server, site, result))
            if state.result and state.result.reports is None:
                _keep(state, result, reports)
            server.changed(document)


def _versions_at(server: KoptServer, site: KernelSite, result: Result) -> list[KernelAddress]:
    return _versions(result.offer, site.kernel, settings_for(server, site.source)[0])


def _versions_in(server: KoptServer, run: Run, offer: Offer) -> list[KernelAddress]:
    """With the flags of the program's build, under which the kernel was searched."""
    original = sources_of(offer)[0]
    settings = settings_for(server, original)[0].model_copy(update={"project": offer.project})
    return _versions(offer, select_kernels(original, run.kernel, run.line, offer.project)[0], settings)


def _versions(offer: Offer, kernel: Kernel, settings: Settings) -> list[KernelAddress]:
    return [
        KernelAddress(
            source=each, settings=settings, kernel=kernel.name, line=(counterpart(kernel, each) or kernel).line
        )
        for each in sources_of(offer)
    ]


def _can_gain_counters(offer: Offer, reports: Reports | None, device: str) -> bool:
    outcome, is_profiled = offer.outcome, reports and all(each.diagnosis for each in reports)
    return bool(not is_profiled and outcome.shapes and outcome.device and outcome.device.name == device)


async def _profiled(server: KoptServer, offer: Offer, versions: list[KernelAddress]) -> Reports:
    reports = []
    for address, timing in zip(versions, _timings(offer), strict=True):
        diagnosis = (await server.daemon.call(DiagnoseRequest(**address, timing=timing))).diagnosis
        reports.append((await _check(server, address)).model_copy(update={"diagnosis": diagnosis}))
    return reports[0], reports[1]


async def _recalled(server: KoptServer, offer: Offer, versions: list[KernelAddress]) -> Reports:
    before, after = [await _check_and_recall(server, each, offer, side) for side, each in enumerate(versions)]
    return before, after


async def _check(server: KoptServer, address: KernelAddress) -> KernelReport:
    return (await server.daemon.call(CheckRequest(**address))).kernels[0]


async def _check_and_recall(server: KoptServer, address: KernelAddress, offer: Offer, side: int) -> KernelReport:
    """With the profile that the store holds of this version, which needs no GPU."""
    report, device, timings = await _check(server, address), offer.outcome.device, _timings(offer)
    if not (report.fingerprint and device and timings):
        return report
    measurement = Measurement(
        file=address["source"].path,
        kernel=report.name,
        fingerprint=report.fingerprint,
        timing=timings[side],
        device=device,
        measured_at=datetime.now(UTC),
    )
    stored = await server.daemon.call(StoredDiagnosisRequest(source=address["source"], measurement=measurement))
    return report.model_copy(update={"diagnosis": stored.diagnosis})


def _timings(offer: Offer) -> tuple[Timing, ...]:
    """The original's and the result's, at the shape where the original is slowest."""
    row = max(offer.outcome.shapes, key=lambda each: each.original.median_us, default=None)
    return (row.original, row.candidate) if row else ()


def _keep(state: KernelState, result: Result, reports: Reports) -> None:
    if state.result and result.same_version(state.result):
        state.result = replace(state.result, reports=reports)
