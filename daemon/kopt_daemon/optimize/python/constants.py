"""Tunes the integer constants at the top level of a Python file, one after another."""

import re
import time
from dataclasses import replace

from kopt_daemon.model.run import Version
from kopt_daemon.optimize.journal import gain
from kopt_daemon.optimize.python.trials import PythonTrials
from kopt_daemon.optimize.trials import Origin

_CONSTANT = re.compile(r"(?m)^(\w+)(?:[ \t]*:[^=\n]+)?[ \t]*=[ \t]*(?:\w+\.constexpr\()?(\d+)\)?[ \t]*(?:#.*)?\r?$")
_DECLARED = re.compile(r"#[ \t]*kopt:[ \t]*tune[ \t]+(\w+)[ \t]+in[ \t]+([\d, \t]+)")
_NAMED_LIKE_A_TILE = re.compile(r"(?i)(?:^|_)(?:block|tile|warps|stages)(?:_|$)")


def find_choices(text: str, discover: bool) -> dict[str, tuple[int, ...]]:
    """The other values to try: those that `# kopt: tune` lists and, with `discover`, a tile's half and multiples."""
    current = {name: int(value) for name, value in _CONSTANT.findall(text)}
    choices: dict[str, tuple[int, ...]] = {
        name: (value * 2, value * 4, value // 2)
        for name, value in current.items()
        if discover and _NAMED_LIKE_A_TILE.search(name) and value.bit_count() == 1
    }
    choices |= {name: tuple(map(int, re.findall(r"\d+", values))) for name, values in _DECLARED.findall(text)}
    return {
        name: tuple(value for value in values if value and value != current[name])
        for name, values in choices.items()
        if name in current
    }


def set_constant(text: str, name: str, value: int) -> str:
    found = [match for match in _CONSTANT.finditer(text) if match[1] == name][-1]
    return f"{text[: found.start(2)]}{value}{text[found.end(2) :]}"


async def descend(
    trials: PythonTrials, base: Version, choices: dict[str, tuple[int, ...]], origin: Origin, seconds: float
) -> list[Version]:
    """Every version that was screened, the base included."""
    deadline, found, best = time.monotonic() + seconds, [base], base
    for name, values in choices.items():
        start = best
        for value in values:
            if time.monotonic() > deadline:
                return found
            parameters = start.parameters | {name: str(value)}
            turned = ", ".join(f"{key} = {setting}" for key, setting in parameters.items())
            step = replace(origin, method="; ".join(filter(None, (origin.method, turned))), parameters=parameters)
            version = await trials.screen(trials.source.edited(set_constant(start.text, name, value)), step)
            if version.outcome and version.outcome.verdict == "correct":
                return found  # An interpreter ran it, so no value can be told from another.
            found.append(version)
            if gain(version) > gain(best) * (1 + trials.journal.settings.epsilon):
                best = version
    return found
