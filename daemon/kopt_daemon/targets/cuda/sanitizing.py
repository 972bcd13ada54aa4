"""Replays launches in a process of their own, under NVIDIA's tools."""

import asyncio
import pickle
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import PurePath
from typing import get_args

from kopt_daemon.core.build import Binary, Program
from kopt_daemon.core.device import DeviceFacts
from kopt_daemon.core.home import state_folder
from kopt_daemon.core.launch import KernelStep, LaunchConfig, Steps
from kopt_daemon.core.outcome import Check
from kopt_daemon.devices.child import python_command
from kopt_daemon.devices.support_kernels import mangled_prefixes
from kopt_daemon.source.preprocessing.expansion import expanded
from kopt_daemon.targets.cuda.runner.messages import Case
from kopt_daemon.toolchain.sanitizer import Race, Report, SanitizerTool, Separates, sanitize
from kopt_daemon.toolchain.sass import BarrierIntervals, disassemble

Runs = Sequence[tuple[Binary, Sequence[Case]]]
_SANITIZER_SECONDS = 120.0
_VECTOR_BYTES = 16
_GROUP_BARRIER = re.compile(r"\bbar(?:rier)?(?:\.cta)?\.(?:sync|arrive)\S*\s+[%\w]+\s*,")


@contextmanager
def replay_command(facts: DeviceFacts, runs: Runs) -> Iterator[list[str]]:
    with tempfile.NamedTemporaryFile(dir=state_folder("cache"), suffix=".replay") as job:
        pickle.dump((int(facts.id), runs), job)
        job.flush()
        yield python_command("kopt_daemon.targets.cuda.runner.replay", job.name)


async def run_sanitizers(
    facts: DeviceFacts, candidate: Runs, original: Runs, programs: Sequence[Program] = ()
) -> list[Check]:
    """A race counts unless the original has it too, by the lines of `programs`: the candidate's, then the original's.

    The other tools stop a kernel at its first fault, so theirs count only if the original is clean.
    """

    async def replay(tool: SanitizerTool, runs: Runs, separates: Separates | None = None) -> Report:
        with replay_command(facts, runs) as command:
            return await sanitize(tool, command, _SANITIZER_SECONDS, _own_kernels(runs), separates)

    async def run(tool: SanitizerTool, runs: Runs) -> Report:
        if tool != "racecheck" or not _has_group_barriers(runs):
            report = await replay(tool, runs)
            # ptxas joins a loop's last reads into one wide load, which may end past a size that is no multiple of 16.
            return await replay(tool, _with_whole_vectors(runs)) if report.has_wide_shared_read else report
        # racecheck overlooks a __syncthreads once groups of warps have passed named barriers unequally often.
        # Its reports give offsets and not the binary, so each binary runs alone.
        checks = []
        for binary, cases in runs:
            intervals = BarrierIntervals(await disassemble(binary), binary.entry)
            checks.append(await replay(tool, [(binary, cases)], intervals.separates))
        worst = min(checks, key=lambda each: ("failed", "not run", "passed").index(each.status))
        is_whole = all(each.races or each.status == "passed" for each in checks)
        return worst.model_copy(update={"races": tuple(race for each in checks if is_whole for race in each.races)})

    async def check(tool: SanitizerTool) -> Check:
        result = await run(tool, candidate)
        if result.status == "failed" and (before := await run(tool, original)).status == "failed":
            if not (programs and result.races and before.races):
                return Check(name=tool, status="not run", detail=f"the original fails it too: {before.detail}")
            if new := await asyncio.to_thread(_new_race, result.races, before.races, programs, original[0][0].arch):
                return Check(name=tool, status="failed", detail=new.detail)
            return Check(name=tool, status="passed", detail=f"it has only the original's races: {before.detail}")
        return Check(name=tool, status=result.status, detail=result.detail)

    return await asyncio.gather(*map(check, get_args(SanitizerTool)))


def _with_whole_vectors(runs: Runs) -> Runs:
    def rounded(geometry: LaunchConfig) -> LaunchConfig:
        update: dict[str, object] = {"shared_bytes": geometry.shared_bytes + -geometry.shared_bytes % _VECTOR_BYTES}
        if isinstance(geometry, Steps):
            update["steps"] = tuple(
                each.model_copy(update={"geometry": rounded(each.geometry)}) if isinstance(each, KernelStep) else each
                for each in geometry.steps
            )
        return geometry.model_copy(update=update)

    def padded(case: Case) -> Case:
        return case.changed(launch=case.launch.model_copy(update={"geometry": rounded(case.launch.geometry)}))

    return [(binary, list(map(padded, cases))) for binary, cases in runs]


def _new_race(after: Sequence[Race], before: Sequence[Race], programs: Sequence[Program], arch: str) -> Race | None:
    """Lines move in an edit, so they are matched by their code. A warning that has become an error is new."""

    def by_code(races: Sequence[Race], program: Program) -> dict[object, dict[object, Race]]:
        code: dict[tuple[str, int], str] = defaultdict(str)
        for word in expanded(program.text, arch):
            code[PurePath(word.place.path).name, word.place.line] += word
        found: dict[object, dict[object, Race]] = defaultdict(dict)
        for race in races:
            texts = frozenset((each.is_write, code[each.file, each.line] or each) for each in race.accesses)
            for is_error in {False, race.is_error}:
                found[texts, is_error][frozenset(race.accesses)] = race
        return found

    new, old = map(by_code, (after, before), programs)
    return next((race for key, each in new.items() if len(each) > len(old[key]) for race in each.values()), None)


def _own_kernels(runs: Runs) -> list[str]:
    """kopt's kernels need no checking, but one whose name the user's code shares is checked with it."""
    return [name for name in mangled_prefixes() if not any(name.encode() in binary.image for binary, _ in runs)]


def _has_group_barriers(runs: Runs) -> bool:
    return any(_GROUP_BARRIER.search(binary.ptx) for binary, _ in runs)
