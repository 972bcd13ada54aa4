"""Tries the recipes that fit a kernel, ahead of the tuner."""

import asyncio
import time

from kopt_daemon.core.build import CompiledKernel
from kopt_daemon.core.events import Progress
from kopt_daemon.core.run import Version
from kopt_daemon.devices.concurrency import gather_or_cancel
from kopt_daemon.search.recipes.fitting import RecipeBook, RecipeEdit
from kopt_daemon.search.trials import Origin, Trials

_MOST_SECONDS = 30.0
_TUNER_SECONDS_AFTER = 3.0
"""Once a recipe has a clear gain. The tuner's first moves show whether it can do better, as it may at a small size."""
_CLEAR_GAIN = 3.0
_MARGIN = 0.1
"""A recipe adds a hundred lines or more, which a few percent do not pay for."""


async def try_recipes(book: RecipeBook, trials: Trials[CompiledKernel], seconds: float) -> float:
    """Offers the fastest that passes the gate, and returns how many of the seconds the tuner may have."""
    started, journal = time.monotonic(), trials.journal
    if not (edits := await asyncio.to_thread(book.fitting_edits)):
        return seconds
    journal.report(Progress(message=f"Trying recipes: {', '.join(each.name for each in book.fitting)}"))

    async def screened(edit: RecipeEdit) -> Version | None:
        origin = Origin("tuner", edit.method, reasoning=edit.reasoning, parameters=edit.parameters)
        return await trials.screen(edit.source, origin, started + min(seconds, _MOST_SECONDS))

    versions = list(filter(None, await gather_or_cancel(map(screened, edits))))
    await trials.offer_best(versions, _MARGIN)
    left = max(seconds - (time.monotonic() - started), 0.0)
    is_clear = any(map(journal.is_offered, versions)) and journal.speedup >= _CLEAR_GAIN
    return min(left, _TUNER_SECONDS_AFTER) if is_clear else left
