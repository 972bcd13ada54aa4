"""One conversation with a model: its turns, their names, and its context.

Round 1 of conversation 2 starts with the turn `KERNEL.r1.p2`. Tool results go to `.turn2`, `.turn3` and so on, and the
rejection of a reply that was just code to `.fix1` or `.fix2`. Each turn is stored before it is asked, once it is
answered, and once its calls have run, so a resumed run takes up the same history and pays for nothing twice.
"""

import asyncio
import itertools
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

from pydantic import ValidationError

from kopt_daemon.core.base import Frozen, digest
from kopt_daemon.core.errors import KilledError, Remedy, UnavailableError
from kopt_daemon.core.events import Progress
from kopt_daemon.core.run import Exchange, Problem, Version
from kopt_daemon.core.wording import as_word, counted
from kopt_daemon.devices.concurrency import Memo
from kopt_daemon.llm.errors import BudgetSpentError, ContextFullError, ReplyPendingError
from kopt_daemon.llm.messages import (
    CHARACTERS_A_TOKEN,
    AssistantMessage,
    ChatMessage,
    Question,
    Reply,
    StopReason,
    ToolResult,
    UserMessage,
)
from kopt_daemon.llm.text_tools import written
from kopt_daemon.search.agent.prompting import TURNS, describe_task, opening, system_prompt
from kopt_daemon.search.agent.toolbox import Toolbox
from kopt_daemon.search.agent.tools import EditTool, SubmitTool, ToolCallError
from kopt_daemon.search.agent.versions import ToolState
from kopt_daemon.search.journal import Journal, is_at_limit
from kopt_daemon.search.metering import MeteredModel

UNUSABLE = {StopReason.EMPTY: "empty", StopReason.CUT_OFF: "cut off at the output limit", StopReason.REFUSED: "refused"}

_REPAIRS = 2
_MOST_CALLS = 12
_CONTEXT_TOKENS = 100_000
"""Past this a context is compacted: well within current models' windows, and each turn is billed for all of it."""
_BETWEEN_ROUNDS = AssistantMessage(text="My round is over.")
"""Some servers refuse a user's message straight after a tool's."""


class Turn(Frozen):
    """What an `Exchange` of the agent keeps beside its text."""

    basis: str
    """A digest of what the context's start says: the instructions, the tools, the device and the hint."""
    follows: str | None
    """The exchange that ends its history. None starts a context."""
    opening: str = ""
    reply: Reply | None = None
    results: tuple[ChatMessage, ...] = ()
    state: ToolState = ToolState()
    """After the reply's calls."""
    then: Literal["turn", "fix", "end"] = "end"


class ModelSession:
    """What the conversations share of the model. One that fails or has yet to answer does not fail the run."""

    def __init__(self, model: MeteredModel) -> None:
        self.model = model
        self.task: Memo[str] = Memo(1)
        self.awaited: list[str] = []
        """The files in which a person has yet to save replies."""
        self.failure: UnavailableError | None = None
        self.spent: str | None = None
        """The budget that did not cover a question."""


class Conversation:
    def __init__(self, toolbox: Toolbox, session: ModelSession) -> None:
        self.toolbox, self._session, self._journal = toolbox, session, toolbox.target.trials.journal
        self._system, self._specs = system_prompt(toolbox.target), tuple(tool.spec() for tool in toolbox.tools)
        run = self._journal.run
        self._basis = digest(self._system, repr(self._specs), run.device.name, run.hint)
        self._history: tuple[ChatMessage, ...] = ()
        """Empty where the next question has to start a context."""
        self._last: Exchange | None = None
        self._results: tuple[ChatMessage, ...] = ()
        for exchange in list(self._journal.exchanges.values()):
            first = self.first_name(exchange.round)
            if exchange.round <= run.rounds and f"{exchange.name}.".startswith(f"{first}.") and exchange.settled:
                self._adopt(exchange, self._turn(exchange))

    def first_name(self, round_number: int) -> str:
        run = self._journal.run
        suffix = f"-{run.namesake + 1}" if run.namesake else ""
        return f"{as_word(run.kernel)}{suffix}.r{round_number}.p{self.toolbox.conversation}"

    async def run_round(self, number: int, start: Version, lead: str) -> StopReason | None:
        """Returns how its last reply stopped, or None if it got none."""
        is_known = start.number == self.toolbox.state.current
        self.toolbox.begin_round(number, start, lead)
        name = first = self.first_name(number)
        stop, fixes = None, 0
        try:
            for count in itertools.count(1):
                if not (exchange := await self._answered(name, count == 1, is_known)):
                    break
                turn = self._turn(exchange)
                if not exchange.settled:
                    exchange, turn = await self._settled(exchange, turn, TURNS - count, fixes < _REPAIRS)
                self._adopt(exchange, turn)
                stop, fixes = turn.reply.stop if turn.reply else None, fixes + (turn.then == "fix")
                if turn.then == "end":
                    return stop
                name = f"{first}.fix{fixes}" if turn.then == "fix" else f"{first}.turn{count + 1}"
            if not self._session.awaited:
                await self.toolbox.submit_best()
        except KilledError as error:
            self._history = ()
            await self._journal.interrupt(error)
            return StopReason.DONE
        return stop

    def _turn(self, exchange: Exchange) -> Turn:
        """0.1.0 kept only a reply's text, which no context continues."""
        with suppress(ValidationError):
            return Turn.model_validate(exchange.turn)
        return Turn(basis="", follows=None, reply=None if exchange.reply is None else Reply.of(exchange.reply))

    def _adopt(self, exchange: Exchange, turn: Turn) -> None:
        before = self._context(turn)
        is_whole = before and turn.reply and (turn.reply.text or turn.reply.message.tool_calls)
        self._history = (*before, turn.reply.message, *turn.results) if is_whole and turn.reply else ()
        self._last, self._results = exchange, turn.results
        self.toolbox.named.states[self.toolbox.conversation] = turn.state

    def _context(self, turn: Turn) -> tuple[ChatMessage, ...]:
        """The messages that the turn's reply answers. Empty if they do not continue this conversation as it is now."""
        if turn.basis != self._basis:
            return ()
        if turn.follows is None:
            return (UserMessage(text=turn.opening),)
        if not (self._history and self._last and self._last.name == turn.follows):
            return ()
        *earlier, last = self._history
        if not turn.opening:
            return self._history
        if isinstance(last, UserMessage):
            return (*earlier, UserMessage(text=f"{last.text}\n\n{turn.opening}"))
        return (*self._history, *[_BETWEEN_ROUNDS] * isinstance(last, ToolResult), UserMessage(text=turn.opening))

    async def _answered(self, name: str, opens_round: bool, is_known: bool) -> Exchange | None:
        """The stored exchange, or else a new one. None if no reply can be had for now."""
        session, stored = self._session, self._journal.exchanges.get(name)
        if stored and stored.reply is not None:
            return stored
        if session.failure:
            return None
        turn = self._turn(stored) if stored else None
        if not (turn and self._context(turn)):
            turn = await self._next_turn(opens_round, is_known, is_fresh=self._is_full())
        try:
            try:
                return await self._ask(name, turn)
            except ContextFullError:
                if turn.follows is None:
                    raise
                return await self._ask(name, await self._next_turn(opens_round, is_known, is_fresh=True))
        except ReplyPendingError as pending:
            session.awaited.append(str(pending))
        except BudgetSpentError as spent:
            session.spent = str(spent)
        except UnavailableError as error:
            if not session.failure:  # Said at once, though the tuner may still be at work.
                self._journal.report(Progress(message=str(error), lasting=True, cause=Problem.of(error).cause))
            session.failure = session.failure or error
        return None

    def _is_full(self) -> bool:
        if not (self._history and self._last):
            return True
        counted_tokens = self._last.usage.input_tokens + self._last.usage.output_tokens
        estimate = self._question("", self._history).characters // CHARACTERS_A_TOKEN
        return max(counted_tokens, estimate) > _CONTEXT_TOKENS

    async def _next_turn(self, opens_round: bool, is_known: bool, is_fresh: bool) -> Turn:
        """A fresh context is the task, what every version showed, the current code and the last results. That costs
        no reply, and loses only the reasoning that no summary or note recorded."""
        toolbox, text = self.toolbox, ""
        if opens_round or is_fresh:
            results = None if opens_round else "\n\n".join(map(written, self._results))
            text = await opening(toolbox, is_fresh, is_known, results)
        if is_fresh:
            task = await self._session.task.get(None, lambda: describe_task(toolbox.target, toolbox.lessons))
            text = f"{task}\n{text}"
        return Turn(basis=self._basis, follows=None if is_fresh or not self._last else self._last.name, opening=text)

    def _question(self, name: str, messages: tuple[ChatMessage, ...]) -> Question:
        return Question(name=name, system=self._system, messages=messages, tools=self._specs)

    async def _ask(self, name: str, turn: Turn) -> Exchange | None:
        state, news = self.toolbox.state, map(written, self._results if turn.follows else ())
        prompt = "\n\n".join(filter(None, (*news, turn.opening)))
        exchange = Exchange(name=name, round=state.round, parent=state.current, method=state.lead, prompt=prompt)
        await _store(self._journal, exchange, turn)
        self.toolbox.report(None, "waiting for the model")
        if (reply := await self._session.model.ask(self._question(name, self._context(turn)))) is None:
            return None
        exchange = exchange.model_copy(update={"reply": written(reply.message), "usage": reply.usage})
        # A reply that was paid for is stored even if the run is cancelled at this very moment.
        return await asyncio.shield(_store(self._journal, exchange, turn.model_copy(update={"reply": reply})))

    async def _settled(self, exchange: Exchange, turn: Turn, left: int, may_repair: bool) -> tuple[Exchange, Turn]:
        """Runs the reply's calls, or judges its code. `left` is the number of replies that the round still has."""
        await asyncio.sleep(0)  # On a resume, the others first take up their stored turns, which these calls may name.
        reply = turn.reply or Reply.of("")
        if reply.stop in UNUSABLE:
            await self._tell_unusable(reply)
        results, then = await (self._run_calls(reply.message) if reply.message.tool_calls else self._judge(reply))
        is_over = not left or (then == "fix" and not may_repair) or is_at_limit(self.toolbox.named.best)
        if then != "end" and is_over:
            submitted = await self.toolbox.submit_best()
            results, then = _extended(results, ["Your round is over.", *filter(None, [submitted])]), "end"
        elif then != "end":
            news = self.toolbox.named.news(self.toolbox.conversation)
            last = [f"This round has {counted(left, 'turn')} left. Submit in the last."] * (left <= 2)
            results = _extended(results, [*["Meanwhile:"] * bool(news), *news, *last])
        turn = turn.model_copy(update={"results": tuple(results), "state": self.toolbox.state, "then": then})
        return await _store(self._journal, exchange.model_copy(update={"settled": True}), turn), turn

    async def _tell_unusable(self, reply: Reply) -> None:
        words = f"A reply was {UNUSABLE[reply.stop]}" + (f": {reply.refusal}" if reply.refusal else ".")
        self.toolbox.report(None, words)
        problem = UnavailableError(words)
        if reply.stop is StopReason.CUT_OFF:
            problem.advise(Remedy.OUTPUT_LIMIT, "Raise --max-output-tokens, or lower --effort.")
        if reply.stop is not StopReason.EMPTY or not self._journal.settings.llm.folder:  # An empty file skips a prompt.
            await self._journal.note_problem(problem)

    async def _run_calls(self, message: AssistantMessage) -> tuple[list[ChatMessage], str]:
        results: list[ChatMessage] = []
        then, skipped = "turn", ""
        for count, call in enumerate(message.tool_calls, 1):
            if count > _MOST_CALLS:
                skipped = f"a reply may make {_MOST_CALLS} calls"
            failure = ToolResult(call_id=call.id, name=call.name, text=f"Not run, since {skipped}.", is_error=True)
            is_safe = call.name != SubmitTool.name and then != "end" and count <= _MOST_CALLS
            results.append(result := failure if skipped and not is_safe else await self.toolbox.run(call, message.text))
            if result.is_error and call.name == EditTool.name:
                skipped = skipped or "an edit before it failed"
            elif not result.is_error and call.name == SubmitTool.name:
                then, skipped = "end", "the round ended with `submit`"
        return results, then

    async def _judge(self, reply: Reply) -> tuple[list[ChatMessage], str]:
        """For a reply with no calls."""
        if not reply.text:
            await self.toolbox.submit_best()
            return [], "end"
        proposal = self.toolbox.target.parse(reply.text)
        if isinstance(proposal, str):
            if reply.stop is StopReason.CUT_OFF:
                problem = "Your reply was cut off at the output limit. Reason less, and make smaller edits."
            elif submitted := await self.toolbox.submit_best(reply.text):
                return [UserMessage(text=submitted)], "end"
            else:
                problem = f"{proposal} Or call a tool."
            return [UserMessage(text=problem)], "fix"
        try:
            text, then = await self.toolbox.propose(proposal), "end"
        except ToolCallError as error:
            text, then = f"{error}\nFind the cause, check the rest for mistakes of its kind, and correct them.", "fix"
        self.toolbox.report(SubmitTool.name, text)
        return [UserMessage(text=text)], then


def _extended(results: list[ChatMessage], lines: Sequence[str]) -> list[ChatMessage]:
    if not lines:
        return results
    return [*results[:-1], results[-1].model_copy(update={"text": "\n".join([results[-1].text, "", *lines])})]


async def _store(journal: Journal, exchange: Exchange, turn: Turn) -> Exchange:
    exchange = exchange.model_copy(update={"turn": turn.model_dump(mode="json")})
    await journal.exchange(exchange)
    return exchange
