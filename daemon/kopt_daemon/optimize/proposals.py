"""Takes one question to its end: the reply is spliced in, judged, repaired, tuned and, if it wins, offered."""

import asyncio
import re
from dataclasses import dataclass, replace
from pathlib import Path

from kopt_daemon.llm.prompts import render
from kopt_daemon.llm.replies import Proposal, parse_reply
from kopt_daemon.model.build import Prepared
from kopt_daemon.model.errors import InputError
from kopt_daemon.model.run import Exchange, Version
from kopt_daemon.model.source import Source
from kopt_daemon.optimize.asking import Asker
from kopt_daemon.optimize.budget import Allowance
from kopt_daemon.optimize.finalists import offer_best
from kopt_daemon.optimize.journal import gain
from kopt_daemon.optimize.trials import Origin, Trials
from kopt_daemon.optimize.tuner.space import Space
from kopt_daemon.optimize.tuner.timed import TimedSearch
from kopt_daemon.source.rewrite import merge_proposal

REPAIRS = 2
_POLISH_SECONDS = 8.0
_WORTH_POLISHING = 0.6
"""Tuning seldom doubles a kernel's speed, so a proposal below this share of the best is left as it is."""


@dataclass(frozen=True)
class Proposer:
    trials: Trials
    asker: Asker
    allowance: Allowance
    device_turn: asyncio.Semaphore
    """Held for a whole tuning search, whose clock would otherwise run while others use the device."""

    async def pursue(self, first: Exchange) -> bool:
        """Returns whether the model replied at all."""
        exchange = first
        for attempt in range(1, REPAIRS + 2):
            reply = await self.asker.ask(exchange)
            if reply is None or not reply.strip():
                return reply is not None or exchange is not first
            proposal = parse_reply(reply)
            problem = proposal if isinstance(proposal, str) else await self._try(proposal, first)
            if problem is None:
                break
            code = proposal.code if isinstance(proposal, Proposal) else ""
            prompt = render("repair", question=first.prompt, code=code, problem=problem)
            exchange = first.model_copy(update={"name": f"{first.name}.fix{attempt}", "prompt": prompt})
        return True

    async def _try(self, proposal: Proposal, exchange: Exchange) -> str | None:
        """Returns what the model has to repair, if anything."""
        try:
            source = await self._splice(proposal.code, exchange.parent)
        except InputError as error:
            return str(error)
        method = f"{exchange.method}: {proposal.method}" if proposal.method else exchange.method
        origin = Origin("model", method, exchange.parent, exchange.round, proposal.reasoning)
        await self.trials.build(source)
        async with self.device_turn:
            version = await self.trials.verify(source, origin)
            if version.outcome and version.outcome.rejected:
                return self._explain(version)
            rejected = await offer_best(self.trials, await self._polish(version, proposal, origin))
        return next((self._explain(each) for each in rejected if each.number == version.number), None)

    def _explain(self, rejected: Version) -> str:
        """The gate's reason with the lines that it cites, since the model never sees the merged file."""
        reason, lines = rejected.outcome.reason if rejected.outcome else "", rejected.text.split("\n")
        file = re.escape(Path(self.trials.original.source.path).name)
        numbers = dict.fromkeys(int(number) for number in re.findall(rf"{file}[:(](\d+)", reason))
        return reason + "".join(f"\nLine {n} is: {lines[n - 1].strip()}" for n in numbers if 0 < n <= len(lines))

    async def _splice(self, code: str, parent: int) -> Source:
        """A proposal that stands alone goes into the original, so that no helper of an earlier one is left behind."""
        original = self.trials.original
        base = await self.trials.build(self.trials.source_of(self.trials.journal.versions[parent]))
        if parent and "<<<" in code:
            fresh = await asyncio.to_thread(merge_proposal, original.source, original.kernel, code)
            if isinstance(await self.trials.build(fresh), Prepared):
                return fresh
        base = base if isinstance(base, Prepared) else original
        return await asyncio.to_thread(merge_proposal, base.source, base.kernel, code)

    async def _polish(self, version: Version, proposal: Proposal, origin: Origin) -> list[Version]:
        built = await self.trials.build(self.trials.source_of(version))
        if not isinstance(built, Prepared) or gain(version) < _WORTH_POLISHING * self.trials.journal.speedup:
            return [version]
        declared = (*self.trials.original.builds[0].plan.tunables, *proposal.tunables)
        space = await asyncio.to_thread(Space, self.trials, built, declared)
        seconds = self.allowance.seconds(_POLISH_SECONDS)
        return await TimedSearch(self.trials, space, version, replace(origin, parent=version.number), seconds).run()
