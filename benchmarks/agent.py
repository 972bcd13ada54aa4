"""What the agent gains over its own first reply, and the turns, tokens and GPU time that this takes.

python -m benchmarks.agent [FOLDER | FILE:KERNEL[:SHAPES]]... --llm manual:DIR --store FILE [--sample N] [-I DIR]

Each kernel has one conversation, in a folder of its own under DIR, and no search by the tuner. Repeat the command to
go on with the replies that were saved meanwhile. The table has every run in the store, so with no kernel it also
reports on what `kopt optimize` did for a folder of Python problems. A run that failed counts as 1.00x.
"""

import argparse
import asyncio
import json
import random
import statistics
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple
from unittest.mock import AsyncMock, patch

from benchmarks.harness import open_device, shapes_of
from kopt_daemon.core.errors import KoptError
from kopt_daemon.core.events import Event
from kopt_daemon.core.records import RunRecord
from kopt_daemon.core.settings import Budget, ModelSettings, Settings
from kopt_daemon.core.source import Kernel, Project
from kopt_daemon.devices.device_lock import Priority
from kopt_daemon.devices.executor import Executor
from kopt_daemon.llm.messages import CHARACTERS_A_TOKEN
from kopt_daemon.llm.providers import open_provider
from kopt_daemon.report.words import describe_event
from kopt_daemon.search.agent.conversation import Turn
from kopt_daemon.search.driver import SearchDriver
from kopt_daemon.search.journal import gain
from kopt_daemon.source.declarations.kernels import select_kernels
from kopt_daemon.source.folder_search import kernels_in_folder
from kopt_daemon.source.text.files import read_source
from kopt_daemon.store.store import Store
from kopt_daemon.targets.card import LocalCard
from kopt_daemon.targets.cuda.search.target import KernelSearchTarget, optimize, reopen

_SEARCHED: ContextVar[str] = ContextVar("searched", default="")
"""The kernel for which the card is taken."""


class Row(NamedTuple):
    name: str
    status: str
    first_reply: float
    agent: float
    over_compiled: float | None
    turns: int
    tokens_in: int
    tokens_out: int
    gpu_seconds: float | None


def _name(file: str, kernel: str) -> str:
    return f"{Path(file).parent.name}.{kernel}"


def row_of(record: RunRecord, gpu_seconds: float | None = None) -> Row:
    """Files count no tokens, so those are estimated from the messages' lengths, without the instructions."""
    run, answered = record.run, [each for each in record.exchanges if each.reply is not None]
    first = next((Turn.model_validate(each.turn).state.versions for each in answered if each.settled), ())
    read = written = history = 0
    for each in answered:
        history += len(each.prompt)
        read, written = read + history, written + len(each.reply or "")
        history += len(each.reply or "")
    compiled = (run.offer and run.offer.outcome.speedup_over_compiled) or 1.0
    return Row(
        _name(run.file, run.kernel),
        run.status,
        max([1.0, *(gain(record.versions[number]) for number in first)]),
        run.speedup or 1.0,
        compiled if run.python else None,
        len(answered),
        run.usage.input_tokens or read // CHARACTERS_A_TOKEN,
        run.usage.output_tokens or written // CHARACTERS_A_TOKEN,
        gpu_seconds,
    )


def _kernels(places: Sequence[str], project: Project) -> Iterator[tuple[Kernel, str]]:
    """Each with its shapes, if any are given."""
    for path, name, shapes, *_ in ([*place.split(":", 2), "", ""] for place in places):
        if name:
            yield select_kernels(read_source(Path(path).resolve()), name, None, project)[0], shapes
        else:
            yield from ((each, "") for each in dict.fromkeys(kernels_in_folder(Path(path).resolve(), project)))


async def _search(kernel: Kernel, shapes: str, settings: Settings, executor: Executor, store: Store) -> bool:
    """False if kopt cannot run the kernel, which then takes no part."""
    name, started = _name(kernel.file, kernel.name), time.monotonic()
    _SEARCHED.set(name)

    def report(event: Event) -> None:
        print(f"{time.monotonic() - started:5.0f} {name}: {describe_event(event)}", file=sys.stderr, flush=True)

    llm = settings.llm.model_copy(update={"folder": settings.llm.folder and f"{settings.llm.folder}/{name}"})
    settings = settings.model_copy(update={"llm": llm})
    run = next((each for each in await store.runs(file=kernel.file) if each.kernel == kernel.name), None)
    try:
        driver = SearchDriver(settings, executor, store, open_provider(llm, None), report)
        if run is None:
            original = await executor.prepare(read_source(kernel.file), kernel, settings.project)
            await optimize(original, shapes_of(original, shapes) if shapes else (), driver)
        elif run.status not in ("done", "failed"):
            await driver.resume(*await reopen(await store.load_run(run.run_id), driver))
    except KoptError as error:
        print(f"{name}: {error}", file=sys.stderr, flush=True)
    return any(each.kernel == kernel.name for each in await store.runs(file=kernel.file))


async def _search_all(options: argparse.Namespace, store: Store, held: Counter[str]) -> None:
    leased = LocalCard._leased

    @asynccontextmanager
    async def counted(card: LocalCard, priority: Priority) -> AsyncIterator[None]:
        async with leased(card, priority):
            started = time.monotonic()
            try:
                yield
            finally:
                held[_SEARCHED.get()] += round(1000 * (time.monotonic() - started))

    provider, _, folder = options.llm.partition(":")
    settings = Settings(
        llm=ModelSettings(provider=provider, folder=folder or None),
        budget=Budget(seconds=None, rounds=options.rounds, proposals=1),
        project=Project(flags=(*(f"-I{each.resolve()}" for each in options.includes), *map("-D{}".format, options.D))),
    )
    waiting = list(_kernels(options.places, settings.project))
    random.Random(options.seed).shuffle(waiting)
    lacking = options.sample or len(waiting)
    with (
        patch.object(KernelSearchTarget, "tune", AsyncMock(return_value=[])),
        patch.object(LocalCard, "_leased", counted),
    ):
        async with open_device(options.device) as executor:
            while waiting and lacking:
                batch, waiting = waiting[:lacking], waiting[lacking:]
                lacking -= sum(await asyncio.gather(*(_search(*each, settings, executor, store) for each in batch)))


def _print(rows: Sequence[Row]) -> None:
    print("\t".join(Row._fields))
    for row in rows:
        print(
            "\t".join("" if each is None else f"{each:.2f}" if isinstance(each, float) else str(each) for each in row)
        )
    first = statistics.geometric_mean(row.first_reply for row in rows)
    agent = statistics.geometric_mean(row.agent for row in rows)
    print(f"# {len(rows)} runs: first reply {first:.2f}x, agent {agent:.2f}x, which is {agent / first:.2f}x that.")
    if compiled := [row.over_compiled for row in rows if row.over_compiled]:
        print(f"# Over torch.compile: {statistics.geometric_mean(compiled):.2f}x.")


async def main(options: argparse.Namespace) -> None:
    store, ledger = Store(options.store), options.store.with_suffix(".gpu-ms.json")
    held = Counter(json.loads(ledger.read_text()) if ledger.exists() else {})
    try:
        if options.places:
            await _search_all(options, store, held)
        records = [await store.load_run(run.run_id) for run in reversed(await store.runs())]
    finally:
        ledger.write_text(json.dumps(held))
        await store.close()
    if not records:
        sys.exit(f"{options.store} holds no run.")
    _print([row_of(each, held[_name(each.run.file, each.run.kernel)] / 1000 or None) for each in records])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("places", nargs="*", metavar="PLACE")
    parser.add_argument("--store", type=Path, required=True, metavar="FILE", help="keeps the runs between commands")
    parser.add_argument("--llm", default="manual:replies", help="manual:DIR or replay:DIR")
    parser.add_argument("--sample", type=int, metavar="N", help="so many that kopt can run, drawn at random")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--device", default="0")
    parser.add_argument("-I", action="append", default=[], dest="includes", metavar="DIR", type=Path)
    parser.add_argument("-D", action="append", default=[], metavar="NAME")
    asyncio.run(main(parser.parse_args()))
