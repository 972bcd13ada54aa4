"""Keeps the edits with which the program itself still passes its check, and gets faster."""

import math
import statistics
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple, get_args

from kopt_daemon.core.device import DeviceFacts
from kopt_daemon.core.program import OutsideKind, Patch, ProgramTimes
from kopt_daemon.core.run import Offer
from kopt_daemon.core.source import FileChange, Kernel
from kopt_daemon.devices.device_lock import lock_gpu
from kopt_daemon.program.builds import WAIT, PatchError, ProgramBuilds, TimedRun
from kopt_daemon.report.words import format_change

_FEWEST_ROUNDS, _MOST_ROUNDS, _ROUNDS_SECONDS = 3, 7, 20.0
_SETTLED = 1.03
"""More rounds change little where each edit's gains so far differ by less."""
_WALL_TOLERANCE = 1.05
_OUTSIDE = frozenset(get_args(OutsideKind))


@dataclass(frozen=True, eq=False)
class Edit:
    kernel: Kernel
    offer: Offer
    names: Collection[str]
    """The kernel's own, and those of the kernels that the edit adds. Or else what `TimedRun.time_of` takes."""
    replaces: tuple["Edit", ...] = ()
    """Later edits that count only if this one is dropped."""
    remake: Callable[[Patch], tuple[FileChange, ...] | None] | None = None
    """For an edit of host code, which the gate cannot judge again: its changes on top of a patch."""

    @property
    def changes_code(self) -> bool:
        return any(name not in _OUTSIDE and not name.startswith(WAIT) for name in self.names)


Carry = Callable[[Edit, Patch], Awaitable[Offer | None]]
"""The edit on top of another patch than it was made on, or None if it does not hold there."""


class Proven(NamedTuple):
    patch: Patch
    gains: dict[Edit, float]
    dropped: dict[Edit, str]
    before: ProgramTimes | None = None
    after: ProgramTimes | None = None


def rounds_for(run_seconds: float) -> int:
    return max(_FEWEST_ROUNDS, min(_MOST_ROUNDS, int(_ROUNDS_SECONDS / (2 * run_seconds + 0.01))))


def patch_of(offers: Sequence[Offer]) -> Patch:
    return reduce(lambda patch, offer: patch.followed_by(offer.changes), offers, Patch())


class Proof:
    def __init__(
        self, builds: ProgramBuilds, carry: Carry, epsilon: float, say: Callable[[str], None], device: DeviceFacts
    ) -> None:
        self._builds, self._carry, self._epsilon, self._say, self._device = builds, carry, epsilon, say, device
        self._dropped: dict[Edit, str] = {}

    async def run(self, edits: Sequence[Edit]) -> Proven:
        """The times that it returns are those of the very patch that it returns."""
        proven = await self._prove(edits)
        await self._builds.end_with_original()
        return proven

    async def _prove(self, offered: Sequence[Edit]) -> Proven:
        while True:
            edits, patch = await self._combined(offered)
            if not edits:
                return Proven(patch, {}, self._dropped)
            try:
                await self._builds.try_patch(patch, any(each.changes_code for each in edits))
                async with lock_gpu(self._device.uuid) if self._device.is_gpu else nullcontext():
                    pairs = await self._alternate(edits)
            except PatchError as error:
                await self._drop_culprit(edits, error)
                continue
            gains = {edit: _gains(pairs, edit.names) for edit in edits}
            for edit, ratios in gains.items():
                middle, lost = statistics.median(ratios), sum(each <= 1 for each in ratios)
                if middle <= 1 + self._epsilon or lost > len(ratios) // 4:
                    seen = f"{format_change(middle)}, and no faster in {lost} of {len(ratios)} rounds"
                    self._dropped[edit] = f"Its edit was dropped: it shows no clear gain in the program ({seen})."
            before, after = _times(pairs, gains)
            only_waits = all(name.startswith(WAIT) for edit in edits for name in edit.names)
            if self._dropped.keys().isdisjoint(edits) and (loss := _loss(pairs, before, after, only_waits)):
                least = min(edits, key=lambda edit: statistics.median(gains[edit]))
                self._dropped[least] = f"Its edit was dropped: {loss}."
            if self._dropped.keys().isdisjoint(edits):
                medians = {edit: statistics.median(ratios) for edit, ratios in gains.items()}
                return Proven(patch, medians, self._dropped, before, after)

    async def _combined(self, edits: Sequence[Edit]) -> tuple[list[Edit], Patch]:
        kept, patch = list[Edit](), Patch()
        for edit in (each for each in edits if each not in self._dropped):
            if any(edit in each.replaces for each in kept):
                continue
            if offer := await self._carry(edit, patch):
                kept.append(edit)
                patch = patch.followed_by(offer.changes)
            else:
                self._dropped[edit] = "Its edit was dropped with one that it rests on. Optimize again."
        return kept, patch

    async def _drop_culprit(self, edits: Sequence[Edit], error: PatchError) -> None:
        """By bisection: the last edit of the shortest run of edits that fails."""
        passing, failing = 0, len(edits)
        while failing - passing > 1:
            middle = (passing + failing) // 2
            try:
                await self._builds.try_patch((await self._combined(edits[:middle]))[1])
                passing = middle
            except PatchError as earlier:
                failing, error = middle, earlier
        self._dropped[edits[failing - 1]] = f"Its edit was dropped. {error}"

    async def _alternate(self, edits: Sequence[Edit]) -> list[tuple[TimedRun, TimedRun]]:
        """Each goes first in turn, so that a card that warms up favours neither."""
        pairs, rounds = [], rounds_for(self._builds.took["run"])
        for number in range(rounds):
            order = (self._builds.time_patched, self._builds.time_original)[:: -1 if number % 2 else 1]
            self._say(f"Timing both programs, round {number + 1} of at most {rounds}")
            first, second = [await run() for run in order]
            pairs.append((first, second) if number % 2 else (second, first))
            gains = (_gains(pairs, edit.names) for edit in edits)
            is_settled = all(max(each) <= _SETTLED * min(each) for each in gains) and not _is_slower_on_clock(pairs)
            if len(pairs) >= _FEWEST_ROUNDS and is_settled:
                break
        return pairs


def _loss(
    pairs: Sequence[tuple[TimedRun, TimedRun]], before: ProgramTimes, after: ProgramTimes, only_waits: bool
) -> str | None:
    """What shows in no kernel's own time, such as the host's time to allocate a workspace."""
    if after.gpu_us >= before.gpu_us and not only_waits:
        return "the program's other kernels lose what it gains"
    if _is_slower_on_clock(pairs):
        return f"every run of the program took longer with it ({format_change(before.wall_us / after.wall_us)})"
    return None


def _is_slower_on_clock(pairs: Sequence[tuple[TimedRun, TimedRun]]) -> bool:
    """A busy host makes three rounds look so up to one time in 20."""
    return min(new.wall_us for _, new in pairs) > _WALL_TOLERANCE * max(old.wall_us for old, _ in pairs)


def _gains(pairs: Sequence[tuple[TimedRun, TimedRun]], names: Collection[str]) -> list[float]:
    """Kernels that are gone no longer ran under their names, which is no gain. Memsets that are gone are one."""
    gone = math.inf if _OUTSIDE.issuperset(names) else 1.0
    times = ([run.time_of(names) for run in pair] for pair in pairs)
    return [(before / after if after else gone) if before else 1.0 for before, after in times]


def _times(
    pairs: Sequence[tuple[TimedRun, TimedRun]], gains: Mapping[Edit, Sequence[float]]
) -> tuple[ProgramTimes, ProgramTimes]:
    """Medians. Noise earns no credit: a kernel with no edit counts as unchanged, unless it lost in every round."""
    parts: list[tuple[Collection[str], float]] = []
    for edit in gains:  # Several may name the memsets.
        names = {name for name in edit.names if not name.startswith(WAIT)}.difference(*(each for each, _ in parts))
        parts.append((names, statistics.median(_gains(pairs, names))))
    for name in {name for old, _ in pairs for name in old.kernel_us}.difference(*(edit.names for edit in gains)):
        ratios = _gains(pairs, [name])
        parts.append(([name], statistics.median(ratios) if max(ratios) < 1 else 1))
    spent = [statistics.median(old.time_of(names) for old, _ in pairs) for names, _ in parts]
    old_wall, new_wall = (statistics.median(run.wall_us for run in runs) for runs in zip(*pairs, strict=True))
    after = sum(time / ratio for time, (_, ratio) in zip(spent, parts, strict=True))
    return ProgramTimes(gpu_us=sum(spent), wall_us=old_wall), ProgramTimes(gpu_us=after, wall_us=new_wall)
