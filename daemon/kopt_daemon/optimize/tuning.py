"""The part of a run that needs no model: the known winner, then the built-in tuner."""

import asyncio

from kopt_daemon.model.events import Progress
from kopt_daemon.optimize.finalists import offer_best
from kopt_daemon.optimize.memory import Memory
from kopt_daemon.optimize.trials import Origin, Trials
from kopt_daemon.optimize.tuner.space import Space
from kopt_daemon.optimize.tuner.timed import TimedSearch
from kopt_daemon.optimize.tuner.untimed import remove_findings

TUNER_SECONDS = 14.0
_MARGIN = 0.03
"""Beyond the user's epsilon. The best of a hundred variants may be a few percent ahead at one shape on one card,
which is no reason to change a kernel."""


async def tune(trials: Trials, memory: Memory, seconds: float) -> None:
    journal, original = trials.journal, trials.original
    if winner := memory.known_winner():
        lesson, source = winner
        reasoning = "The best result of an earlier run on this kernel, verified again."
        origin = Origin(lesson.author, lesson.method, reasoning=reasoning, parameters=lesson.parameters)
        if version := await trials.screen(source, origin):
            await trials.confirm(version)
    space = await asyncio.to_thread(Space, trials, original, original.builds[0].plan.tunables)
    if original.builds[0].plan.fixed_geometry:
        await journal.note(f"The tuner left the launch alone: {original.builds[0].plan.fixed_geometry}")
    journal.report(Progress(message=f"Tuning {', '.join(knob.name for knob in space.knobs) or 'nothing'}"))
    if trials.executor.facts.is_gpu:
        search = TimedSearch(trials, space, journal.versions[0], Origin("tuner", ""), seconds)
        await offer_best(trials, await search.run(memory.tuner_hints()), _MARGIN)
    elif journal.run.offer is None:
        await remove_findings(trials, space, await trials.executor.predict(original))
    await journal.update(tuned=True)
    await memory.learn()
