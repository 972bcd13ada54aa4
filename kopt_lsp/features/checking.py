"""Compiles and predicts while the user types. Only kernels whose code changed are asked about."""

import asyncio
from functools import partial

from kopt_daemon.core.errors import KoptError, UnavailableError
from kopt_daemon.service.protocol import CheckRequest, KernelReport
from kopt_lsp.advice import problem_of, report_error
from kopt_lsp.requests import target
from kopt_lsp.server import KoptServer
from kopt_lsp.snapshot import Learned
from kopt_lsp.state import Document
from kopt_lsp.view import KernelView, nearest_first

MOST_FAILURES = 3
"""After this many, the fault lies with the daemon or a setting, and the other kernels would only meet it too."""


def check_soon(server: KoptServer, document: Document, delay: float) -> None:
    server.start_pass(document, "check", partial(_check_document, server, document, delay))


def check_afresh(server: KoptServer, document: Document) -> None:
    document.recheck = set(document.snapshot.sites)
    check_soon(server, document, 0)


async def _check_document(server: KoptServer, document: Document, delay: float) -> None:
    await asyncio.sleep(delay)
    server.changed(document)
    failures = 0
    for view in nearest_first(document):
        if view.site.id not in document.recheck and _is_checked(view):
            # Comparing hundreds of kernels must not hold up a hover.
            await asyncio.sleep(0)
            continue
        try:
            await _check(server, view)
        except KoptError as error:
            view.state.report = None
            view.state.problem = Learned(view.site, problem_of(server, error))
            report_error(server, error, once=True)
            failures += 1
        else:
            document.recheck.discard(view.site.id)
        server.changed(document)
        if failures == MOST_FAILURES:
            return


def _is_checked(view: KernelView) -> bool:
    earlier = view.state.report
    # An error may stand in text that the kernel's key leaves out, such as an unclosed comment.
    failed = earlier is not None and earlier.value.compiles is False and earlier.site is not view.site
    return earlier is not None and not failed and view.site.same_code(earlier.site)


async def _check(server: KoptServer, view: KernelView) -> None:
    request = CheckRequest(**target(server, view.site))
    report = None
    if server.device is None:
        # Opening a GPU takes seconds. Until it is open the default architecture serves, unless the code needs another.
        settings = request.settings.model_copy(update={"device": "cpu"})
        report = await _report(server, request.model_copy(update={"settings": settings}))
    if report is None or report.compiles is False:
        report = await _report(server, request)
    if view.state.report is None:
        view.state.problem = None
    view.state.report = Learned(view.site, report)


async def _report(server: KoptServer, request: CheckRequest) -> KernelReport:
    try:
        return (await server.daemon.call(request)).kernels[0]
    except UnavailableError:
        # A check is cheap to repeat, and the second call starts a new daemon if the first found it dead.
        return (await server.daemon.call(request)).kernels[0]
