"""Optimize, Resume and Cancel: runs a search, keeps what it reports, and hands its result to `offers`."""

import asyncio
from collections.abc import Callable
from functools import partial
from pathlib import Path
from uuid import uuid4

from lsprotocol import types

from kopt_daemon.core.choices import KEY_SETTINGS
from kopt_daemon.core.errors import InputError, KoptError, Remedy
from kopt_daemon.core.events import Event, Offered, Progress, Stepped, Tried
from kopt_daemon.core.run import RunOptions
from kopt_daemon.core.settings import Settings, UntrustedServer
from kopt_daemon.core.source import Source
from kopt_daemon.report.words import describe_event
from kopt_daemon.service.protocol import OptimizeRequest, ResumeRequest
from kopt_daemon.service.trust import trust
from kopt_daemon.source.text.project_file import read_project_file
from kopt_lsp import advice, commands
from kopt_lsp.features import offers
from kopt_lsp.features.explaining import explain_soon
from kopt_lsp.features.measuring import measure_soon
from kopt_lsp.features.recovery import complete_from_store, ending_of, note_run
from kopt_lsp.jobs import cancel_job, start_job
from kopt_lsp.markup import unlinked
from kopt_lsp.requests import settings_for, target
from kopt_lsp.results import keep_result
from kopt_lsp.server import KoptServer
from kopt_lsp.state import Activity, Document, EditorJob, Ending, Search
from kopt_lsp.view import KernelView

TRUST = "Trust"
NO_MODEL = "No model is set up, so only kopt's built-in tuner runs."


def register(server: KoptServer) -> None:
    commands.on_command(server, commands.OPTIMIZE, _optimize)
    commands.on_command(server, commands.RESUME, _resume)
    commands.on_command(server, commands.CANCEL, _cancel)


def _optimize(server: KoptServer, document: Document, view: KernelView, hint: str = "") -> None:
    _RunningSearch(server, document, view, Search(view.site.own_code, hint.strip())).start()


def _resume(server: KoptServer, document: Document, view: KernelView) -> None:
    last = view.unfinished_search
    if last is None or last.run_id is None:
        raise InputError(f"{view.site.kernel.name} has no unfinished search of its present code. Choose Optimize.")
    search = Search(last.code, last.hint, run_id=last.run_id, trials=dict(last.trials), usage=last.usage)
    search.discarded = last.discarded
    _RunningSearch(server, document, view, search).start()


def _cancel(server: KoptServer, document: Document, view: KernelView) -> None:
    if job := view.state.job:
        cancel_job(server, document, job)
        if job.automatic:
            document.passes["measure"].cancel()


class _RunningSearch:
    def __init__(self, server: KoptServer, document: Document, view: KernelView, search: Search) -> None:
        self._server, self._document, self._view, self._search = server, document, view, search
        self._ending = Ending.CANCELLED
        """What holds unless the work gets as far as saying otherwise."""

    def start(self) -> None:
        start_job(self._server, self._document, self._view, Activity.OPTIMIZING, self._work, on_end=self._end)
        self._view.state.search = self._search
        offers.close_review(self._server, self._document, self._view)

    async def _work(self, job: EditorJob) -> None:
        try:
            request, ask = await self._request(job), partial(ask_editors_model, self._server)
            run = await self._server.daemon.call(request, partial(self._note, job), ask)
        except KoptError as error:
            self._ending = Ending.INTERRUPTED if error.remedy is Remedy.RETRY else Ending.FAILED
            self._search.problems = [self._view.worded(advice.problem_of(self._server, error))]
        except Exception:
            self._ending = Ending.FAILED
            raise
        else:
            self._ending = ending_of(run)
            note_run(self._search, run)
            if run.offer:
                self._note(job, Offered(run_id=run.run_id, offer=run.offer))

    def _end(self) -> None:
        self._search.ending = self._ending
        if not self._server.is_ending:
            self._server.spawn(self._conclude())

    async def _conclude(self) -> None:
        """One message for what went wrong, and one for the result or its absence."""
        server, document, view, search = self._server, self._document, self._view, self._search
        await complete_from_store(server, document, view.site, search)
        if view.state.search is not search:
            return
        if document.is_open:
            measure_soon(server, document)  # The search may have displaced this kernel's profile.
        result = view.state.result
        has_result = result is not None and result.run_id == search.run_id
        if self._ending is Ending.CANCELLED:
            return
        resume = [commands.button(server, "Resume", commands.RESUME, view.site)] if view.unfinished_search else []
        for problem in search.problems[-1:]:
            advice.report(server, view, problem, resume if search.run_id else [])
        if has_result and not search.settled:
            await offers.announce(server, document, view.site.id)
        elif not search.problems and search.discarded is None:
            server.tell(f"{view.site.kernel.name}: {search.summary}")

    def _note(self, job: EditorJob, event: Event) -> None:
        server, search = self._server, self._search
        if isinstance(event, Tried | Offered | Stepped):
            search.run_id = event.run_id
        if isinstance(event, Progress) and event.cause:
            job.advance(event.cause)
        elif isinstance(event, Progress) and event.lasting:
            if event.message != server.last_notice:
                server.last_notice = event.message
                server.tell(event.message)
        elif isinstance(event, Progress) and event.usage:
            search.usage = event.usage
            job.advance(event.message)
        elif isinstance(event, Progress | Stepped):
            job.advance(describe_event(event))
            search.steps.append(job.step)
        elif isinstance(event, Tried):
            search.trials[event.version] = event
        elif isinstance(event, Offered) and event.offer.version != search.discarded:
            keep_result(server, self._document, self._view.site, event.run_id, event.offer)
            explain_soon(server, self._document, self._view.site)
        server.changed(self._document)

    async def _request(self, job: EditorJob) -> OptimizeRequest | ResumeRequest:
        site, search = self._view.site, self._search
        settings, key = await settings_with_model(self._server, site.snapshot.source, job.advance)
        if search.run_id:
            return ResumeRequest(run_id=search.run_id, settings=settings, api_key=key)
        project_file = None if search.hint else read_project_file(Path(site.source.path).parent)
        search.hint = project_file.hint if project_file else search.hint
        fields = target(self._server, site)
        fields["settings"] = settings
        return OptimizeRequest(**fields, api_key=key, run_options=RunOptions(hint=search.hint))


async def ask_editors_model(server: KoptServer, system: str, prompt: str) -> str:
    request_id, question = uuid4().hex, {"system": system, "prompt": prompt}
    try:
        return str(await server.protocol.send_request_async("kopt/askModel", question, request_id))
    except asyncio.CancelledError:
        # Otherwise the model goes on writing, at the user's expense.
        server.cancel_request(types.CancelParams(request_id))
        raise


async def _ask_to_trust(server: KoptServer, untrusted: UntrustedServer) -> bool:
    if server.capability("window.show_message") is None:
        return False  # The run's note names `kopt trust`.
    message = f"{untrusted.file} came with the repository, and would send your code to {untrusted.server}. Allow that?"
    actions = [types.MessageActionItem(TRUST), types.MessageActionItem("Use the Built-in Tuner")]
    question = types.ShowMessageRequestParams(types.MessageType.Warning, unlinked(message), actions)
    answer = await server.window_show_message_request_async(question)
    if answer is None or answer.title != TRUST:
        return False
    trust(Path(untrusted.file), untrusted.digest)
    return True


async def settings_with_model(
    server: KoptServer, source: Source, say: Callable[[str], None]
) -> tuple[Settings, str | None]:
    options = server.options
    settings, key = settings_for(server, source, with_model=True)
    if untrusted := settings.llm.untrusted:
        say("Waiting for your answer")
        if await _ask_to_trust(server, untrusted):
            settings, key = settings_for(server, source, with_model=True)
        elif server.capability("window.show_message"):
            # The user has just said no, and needs no reminder of how to say yes.
            settings = settings.model_copy(update={"llm": settings.llm.model_copy(update={"untrusted": None})})
        say("")
    # Someone who has just kept the code from one server has not chosen another.
    if settings.llm.provider == "none" and not options.llm and not untrusted:
        if not options.reviews_offers:
            server.tell_once(f"{NO_MODEL} For rewrites by a model, set {KEY_SETTINGS}, or the option `kopt.baseUrl`.")
        elif await server.protocol.send_request_async("kopt/hasModel", {}):
            settings = settings.model_copy(update={"llm": settings.llm.model_copy(update={"provider": "editor"})})
        else:
            button = advice.setting_button(server, "Set API Key", advice.API_KEY)
            server.tell_once(f"{NO_MODEL} For rewrites by a model, set an API key.", buttons=[button])
    return settings, key
