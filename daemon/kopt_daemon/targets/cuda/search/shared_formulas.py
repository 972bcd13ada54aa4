"""Finds a candidate that works from what a formula is today, instead of calling it.

A `__host__ __device__` function that the host calls too, such as an integrand, is the user's to change. A closed form
of it passes the gate, and is wrong after the next edit. So both versions are compared again with its result scaled.
"""

import asyncio
import re
from collections.abc import Collection

from kopt_daemon.core.build import CompiledKernel
from kopt_daemon.core.errors import KilledError, KoptError
from kopt_daemon.core.outcome import GateOptions, Outcome
from kopt_daemon.core.source import Kernel, Source
from kopt_daemon.devices.executor import Executor
from kopt_daemon.source.declarations.declarators import DeclarationKind
from kopt_daemon.source.declarations.kernels import counterpart
from kopt_daemon.source.declarations.symbols import symbols_of, usage_of
from kopt_daemon.source.edits.rewrite import edit_each_file
from kopt_daemon.source.preprocessing.unit import recent_unit
from kopt_daemon.source.text.lines import apply_replacements

_RETURN = re.compile(r"\breturn\b([^;]+);")
_RETURNS_A_REAL = re.compile(r"\b(float|double)\s+\w+\s*$")


def shared_formulas(source: Source, kernel: Kernel) -> list[str]:
    """The names of the functions with a real result that both the kernel and host code call, in editable files."""
    symbols, paths = symbols_of(recent_unit(source, kernel.project)), {view.path for view in source.views()}
    on_host = (
        each for each in symbols.pieces if each.kind is DeclarationKind.FUNCTION and not each.declarator.on_device
    )
    called = {name for each in on_host for name in usage_of(each.text).calls}
    used = (each for each in symbols.needs(symbols.definition(kernel)) if each.file.path in paths)
    formulas = (each for each in used if each.is_function and _RETURNS_A_REAL.search(each.text.partition("(")[0]))
    return sorted({each.names[0] for each in formulas} & called)


def _scaled(source: Source, kernel: Kernel, names: Collection[str]) -> Source:
    """No line moves."""
    symbols = symbols_of(recent_unit(source, kernel.project))
    functions = [each for name in names for each in symbols.named(name, DeclarationKind.FUNCTION)]

    def edited(view: Source) -> str:
        own = (each for each in functions if each.file.path == view.path)
        returns = (found.span(1) for each in own for found in _RETURN.finditer(each.file.code, each.start, each.end))
        return apply_replacements(view.text, [(a, b, f" 1.25f * ({view.text[a:b]})") for a, b in returns])

    return edit_each_file(source, edited)


async def bypassed_formula(
    executor: Executor, original: CompiledKernel, candidate: Source, options: GateOptions
) -> str | None:
    """The reason to refuse the candidate. None also if the original no longer runs once it is changed."""
    if not (names := await asyncio.to_thread(shared_formulas, original.source, original.kernel)):
        return None
    old, new = [await asyncio.to_thread(_scaled, each, original.kernel, names) for each in (original.source, candidate)]
    options = options.model_copy(update={"screening": True, "timed": False})
    try:
        changed = await executor.prepare(old, counterpart(original.kernel, old) or original.kernel, original.project)
        built = await executor.prepare_candidate(changed, new.text, new.others)
        if isinstance(built, Outcome) or (await executor.judge(changed, built, options)).verdict != "wrong":
            return None
    except KilledError:
        raise
    except KoptError:
        return None
    listed = " or ".join(f"`{name}`" for name in names)
    return (
        f"It no longer matches the original once {listed} returns something else. Host code calls that function too, "
        "and the user may edit it. Call it wherever the original does, and use no copy or closed form of it."
    )
