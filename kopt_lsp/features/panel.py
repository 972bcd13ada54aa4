"""What the VS Code extension shows beyond LSP: its panel, its list of kernels and its status bar."""

import asyncio
from dataclasses import replace
from pathlib import Path
from typing import Any

from pygls.uris import to_fs_path

from kopt_daemon.core.errors import KoptError
from kopt_daemon.core.program import Fusion
from kopt_daemon.core.run import Usage
from kopt_daemon.report.words import describe_program_times, format_change, format_verdict
from kopt_daemon.source.text.files import read_source
from kopt_lsp.advice import describe
from kopt_lsp.features.history import describe_version, other_versions
from kopt_lsp.program_state import PROGRAM, ProgramState
from kopt_lsp.requests import take_snapshot
from kopt_lsp.server import KoptServer
from kopt_lsp.state import Activity, Document, Standing
from kopt_lsp.status import ENDINGS, Phase, activity_of, describe_job, status_of
from kopt_lsp.summary import explanation, headline
from kopt_lsp.view import KernelView, views

Json = dict[str, Any]
RESULT_TITLES = {Standing.WAITING: "Result", Standing.HELD: "Held result", Standing.APPLIED: "Applied"}


def register(server: KoptServer) -> None:
    @server.feature("kopt/panel")
    def panel(params: Any) -> Json | None:
        if params.kernel == PROGRAM:
            return {"html": program_html(server.program), "versions": []}
        try:
            document, view = server.find(params.uri, params.kernel, even_if_gone=True)
        except KoptError:
            return None
        return {"html": panel_html(view, view.site.id in document.snapshot.sites), "versions": _versions(view)}

    @server.feature("kopt/kernels")
    async def kernels(params: Any) -> list[Json]:
        found = []
        for uri in params.uris:
            await asyncio.sleep(0)
            found += _kernels_in(server, uri)
        return found

    def announce(document: Document) -> None:
        if server.options.reviews_offers:
            server.protocol.notify("kopt/changed", _status(server) | {"uri": document.snapshot.uri})

    server.painters.append(announce)
    server.program_painters.append(lambda: server.protocol.notify("kopt/changed", _status(server) | {"uri": ""}))


def panel_html(view: KernelView, is_in_file: bool = True) -> str:
    # These are slow to import, and most sessions need neither.
    from kopt_daemon.report.comparison import compare_versions
    from kopt_daemon.report.page import Page, render_page

    search, timed, result, status = view.state.search, view.timed, view.result, status_of(view)
    page = Page(
        kernel=view.site.kernel.name,
        file=Path(view.site.snapshot.source.path).name,
        headline=headline(view) if is_in_file else "It is not in the file now, or cannot be read there.",
        status=status.text,
        notes=explanation(view),
        timings=timed.timings if timed else (),
        device=timed.device.name if timed else "",
        diagnosis=view.diagnosis,
        history=view.state.history,
    )
    if search:
        ending = (
            [f"{ENDINGS[search.ending]}."] if search.ending in ENDINGS and status.phase is not Phase.STOPPED else []
        )
        page = replace(
            page,
            search_notes=[*ending, *map(describe, search.problems), *filter(None, [search.summary]), *search.notes],
            hint=search.hint,
            steps=search.steps,
            is_searching=search.ending is None,
            usage=search.usage,
            trials=list(search.trials.values()),
            unverified=search.unverified,
        )
    if result:
        is_provisional = search is not None and search.ending is None and search.run_id == result.run_id
        title = "Best so far" if is_provisional else RESULT_TITLES[result.standing]
        comparison = compare_versions(*result.reports) if result.reports else None
        page = replace(page, offer=result.offer, offer_title=title, comparison=comparison)
    return render_page(page)


def program_html(state: ProgramState) -> str:
    """The agent's steps over all kernels, and for each edit of the patch, why it is faster and can be trusted."""
    from kopt_daemon.report.comparison import compare_versions
    from kopt_daemon.report.page import KernelEdit, Page, render_page

    report, run = state.report, state.reviewed
    headline, *notes = (describe_program_times(report) if report else None) or [""]
    searched = [each for each in report.kernels if each.run_id and each.reason] if report else []
    fusions = report.fusions if report else ()
    names = {each.run_id: each.name for each in fusions}
    comparisons = {run_id: compare_versions(*reports) for run_id, reports in state.reports.items()}
    proved = run.program.edited if run and run.program and run.program.basis == "measured" else []
    speedups = {each.run_id: each.speedup for each in proved}
    page = Page(
        kernel="The program",
        file=Path(report.commands.folder).name if report else "",
        headline=headline,
        status=state.status,
        notes=[*notes, *(_describe_fusion(each) for each in fusions if each.verdict == "faster")],
        search_notes=[
            *(f"{each.name}: {each.reason}" for each in searched),
            *(_describe_fusion(each) for each in fusions if each.verdict != "faster"),
        ],
        steps=state.steps,
        is_searching=state.is_searching,
        usage=Usage.total(state.usages.values()),
        offer=run.offer if run else None,
        offer_title="Result" if state.result else "Applied",
        edits=[
            KernelEdit(
                names.get(each.run_id, each.kernel), each.offer, comparisons.get(each.run_id), speedups.get(each.run_id)
            )
            for each in state.edits
            if each.offer
        ],
    )
    return render_page(page)


def _describe_fusion(fusion: Fusion) -> str:
    what = f"{'Fusing' if fusion.kind == 'fusion' else 'Removing'} {fusion.name}"
    gain = format_change(fusion.speedup) if fusion.speedup else "in the patch" * (fusion.verdict == "faster")
    return f"{what} at {Path(fusion.file).name}:{fusion.line}: {' · '.join(filter(None, (gain, fusion.reason)))}"


def _versions(view: KernelView) -> list[Json]:
    return [
        {"label": describe_version(point), "detail": point.date, "fingerprint": point.measurement.fingerprint}
        for point in other_versions(view)
    ]


def _kernels_in(server: KoptServer, uri: str) -> list[Json]:
    is_known = uri in server.documents
    try:
        if (document := server.documents.get(uri)) is None:
            source = read_source(to_fs_path(uri) or uri)
            # A project may have thousands of C++ headers, and parsing them all would hold up the list.
            if Path(source.path).suffix not in (".cu", ".cuh", ".py") and "__global__" not in source.text:
                return []
            document = Document(take_snapshot(server, uri, None, source))
    except KoptError:
        return []  # Deleted or unreadable since the client listed it.
    return [
        {
            "uri": uri,
            "kernel": view.site.id,
            "line": document.snapshot.index.line_at(view.site.name_span.start),
            "firstLine": view.site.lines.start,
            "lastLine": view.site.lines.stop - 1,
            "headline": (status_of(view).text or headline(view)) if is_known else "",
        }
        for view in views(document)
    ]


def _status(server: KoptServer) -> Json:
    jobs, results = [], []
    for uri, document in server.documents.items():
        for kernel_id, state in document.kernels.items():
            if job := state.job:
                doing = {"activity": activity_of(job), "text": describe_job(state, job)}
                jobs.append({"uri": uri, "kernel": kernel_id} | doing)
            if state.result and state.has_waiting_result:
                results.append({"uri": uri, "kernel": kernel_id, "verdict": format_verdict(state.result.offer.outcome)})
    program, whole = server.program, {"uri": "", "kernel": PROGRAM}
    if program.task or program.profiled:
        activity = program.activity if program.task else Activity.PROFILING
        jobs.append(whole | {"activity": activity, "text": program.status})
    if program.result and program.result.offer:
        results.append(whole | {"verdict": format_verdict(program.result.offer.outcome)})
    device = server.device
    return {"device": device and {"name": device.name, "isGpu": device.is_gpu}, "jobs": jobs, "results": results}
