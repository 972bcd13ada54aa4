"""`kopt sweep`."""

import re

from kopt_daemon.cli.command import Answer, Session
from kopt_daemon.cli.search import conclude
from kopt_daemon.model.errors import InputError
from kopt_daemon.model.run import Commission
from kopt_daemon.model.sweep import Sweep
from kopt_daemon.service.protocol import OptimizeRequest

_SETTING = re.compile(r"\s*([A-Za-z_]\w*)\s*=((?:\s*[-\w.:]+\s*,)*\s*[-\w.:]+\s*)", re.ASCII)


async def sweep(session: Session) -> Answer:
    asked = Sweep(space=_space(session.options.values), where=session.options.where)
    run = await session.call(OptimizeRequest(**session.kernel_fields(), commission=Commission(sweep=asked)))
    return conclude(run, session.options.apply)


def _space(settings: list[str]) -> dict[str, tuple[str, ...]]:
    space: dict[str, tuple[str, ...]] = {}
    for text in settings:
        if not (match := _SETTING.fullmatch(text)):
            raise InputError(f"--set `{text[:80]}` is not understood. Give a name and its values: --set TILE=16,32.")
        values = (*space.get(match[1], ()), *(value.strip() for value in match[2].split(",")))
        space[match[1]] = tuple(dict.fromkeys(values))
    return space
