"""What a candidate may change in a launcher: only the launch's own arithmetic, and that without side effects.

It may also not freeze a name that the old launch followed. No test shows such an edit to be wrong: it is right for
today's value, and fails when someone changes that.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from kopt_daemon.core.base import closure
from kopt_daemon.core.lexicon import only_code
from kopt_daemon.core.source import Kernel, Source
from kopt_daemon.source.declarations.declarators import BUILT_IN_TYPES, DeclarationKind
from kopt_daemon.source.declarations.symbols import Piece, Symbols, symbols_of
from kopt_daemon.source.edits.geometry_locals import MUTATIONS, declared_locals, ranges_to_delete, used_only_in
from kopt_daemon.source.edits.launch_names import LaunchNames
from kopt_daemon.source.edits.rewrite import OPT_IN_ATTRIBUTE
from kopt_daemon.source.launches.sites import LaunchSite, every_launch_site
from kopt_daemon.source.preprocessing.macros import expand
from kopt_daemon.source.preprocessing.unit import recent_unit
from kopt_daemon.source.text.brackets import closing, variables_in, without_casts
from kopt_daemon.source.text.lines import apply_replacements
from kopt_daemon.source.text.tokens import is_identifier, join, tokens

_ARITHMETIC = re.compile(
    r"dim3|sizeof|alignof|decltype|static_cast|u?int\d*(_t)?|size_t|make_\w+\d|return|if|for|while|switch|constexpr"
    r"|min|max|clamp|abs|ceil_div|(fmin|fmax|fabs|ceil|floor|round|sqrt|log2?|exp2?|pow)f?|__align__|alignas|noexcept"
)
_LONE_LAUNCH = re.compile(r"\{ ([^;{}()]*< ?< ?<[^;{}]*;) \}")
_NEVER = frozenset({"asm", "__asm__", "new", "delete", "throw", "goto", "operator"})


class LauncherParts(NamedTuple):
    fixed: list[str]
    """The tokens that must stay."""
    arithmetic: list[str]
    """The expressions of the kernel's launches, and of the variables that only they read."""


def split_launcher(piece: Piece, kernel_name: str, sites: Sequence[LaunchSite]) -> LauncherParts:
    own = [site for site in sites if piece.start <= site.span.start < piece.end and not site.in_macro]
    if not own or piece.kind is DeclarationKind.KERNEL:
        return LauncherParts(tokens(piece.text), [])
    code, function = piece.file.code, (piece.start, piece.end)
    holes = []
    for site in own:
        holes.append((site.grid.span.start, (site.shared or site.block).span.end))
        holes += [(each.span.start, each.span.end) for each in site.template_arguments]
    arithmetic = [code[start:end] for start, end in holes]
    for opt_in in opt_in_calls(code, function, kernel_name):
        holes.append(opt_in.span())
        arithmetic += [opt_in[1], opt_in[2]]
    private = used_only_in(code, declared_locals(code, function), holes)
    arithmetic += [each for local in private for each in local.expressions]
    shifted = ((start - piece.start, end - piece.start, " ") for start, end in holes + ranges_to_delete(private))
    fixed = join(tokens(apply_replacements(piece.text, shifted)))
    # Braces around a launch alone mean nothing, and its opt-in call can bring a pair.
    return LauncherParts(tokens(_LONE_LAUNCH.sub(r"\1", fixed)), arithmetic)


def opt_in_calls(code: str, function: tuple[int, int], kernel_name: str) -> Iterator[re.Match[str]]:
    """Each statement that allows the kernel more shared memory. Its groups are the instance and the size."""
    instance = rf"[\w:]*\b{re.escape(kernel_name)}\b[^;]*?"
    call = rf"cudaFuncSetAttribute\s*\(\s*({instance}),\s*{OPT_IN_ATTRIBUTE}\s*,([^;]*)\)\s*;"
    return re.compile(rf"(?<=[;{{}}])\s*{call}").finditer(code, *function)


def callees(words: Sequence[str]) -> set[str]:
    """What the tokens call. A call through a template, a pointer or a lambda counts under the token before it."""
    found = set()
    for index, (word, after) in enumerate(pairwise(words)):
        if after == "(" and word == ">" and "<" in words[:index]:
            found.add(words[max(at for at in range(index) if words[at] == "<") - 1])
        elif after == "(" and (is_identifier(word) or word in "]}"):
            found.add(word)
        elif after == "(" and word == ")" and words[index - 2] in "(*" and not _is_type(words[index - 1]):
            found.add(words[index - 1])
    return {name for name in found if not _is_type(name) and not _ARITHMETIC.fullmatch(name)}


def side_effect(expression: str, place: Piece, symbols: Symbols, trusted: set[str]) -> str | None:
    """The token that could give a host expression a side effect. `trusted` are calls that the original made."""
    words = expand(tokens(expression), place.file.macros_at(place.end))
    for word, after in pairwise([*words, ""]):
        if word in MUTATIONS or word in _NEVER or word == ";" or (word, after) == (">", ">="):
            return word
    return next((name for name in sorted(callees(words) - trusted) if not _is_pure(name, symbols, frozenset())), None)


def _is_type(word: str) -> bool:
    return word in BUILT_IN_TYPES or word.endswith("_t")


def _is_pure(name: str, symbols: Symbols, callers: frozenset[str]) -> bool:
    """Whether a project function only computes: it calls nothing that does more, and reaches no state."""
    functions = [each for each in symbols.named(name, DeclarationKind.FUNCTION) if each.declarator.has_body]
    if name in callers:
        return True
    for function in functions:
        words = expand(tokens(function.text), function.file.macros_at(function.start))
        body = words[words.index("{") :]
        variables = (each for word in set(body) for each in symbols.named(word, DeclarationKind.VARIABLE))
        has_state = "static" in body or any(not each.declarator.on_device for each in variables)
        if has_state or _NEVER.intersection(body) or {"*", "&"}.intersection(function.declarator.parameters):
            return False
        if not all(_is_pure(callee, symbols, callers | {name}) for callee in callees(body)):
            return False
    return bool(functions)


_LOOP = re.compile(r"\b(?:for|while)\s*\(")
_FLOW = re.compile(r"(\w+)\s*[-+*/]?=(?!=)([^;]*)|#\s*define\s+(\w+)(.*)")
_SPREAD = frozenset({"threadIdx", "blockIdx", "blockDim", "gridDim"})


def frozen_names(old: Source, old_kernel: Kernel, new: Source, new_kernel: Kernel) -> Iterator[str]:
    """For each such name, why the candidate is refused and what to do instead."""
    sites = every_launch_site(old, old_kernel), every_launch_site(new, new_kernel)
    for old_site, new_site in zip(*sites, strict=True) if len(sites[0]) == len(sites[1]) else ():
        before, after = LaunchNames(old_site, old_kernel), LaunchNames(new_site, new_kernel)
        if _spelling(before) == _spelling(after):
            continue
        for name in _lost_choices(before, after):
            yield (
                f"`{name}` chose the launch at line {old_site.line}, and no longer does. "
                f"Keep the geometry in terms of `{name}`, and make the kernel right for each value of it."
            )
        for name in _lost_constants(_DeviceCode(old, old_kernel, before), _DeviceCode(new, new_kernel, after)):
            yield (
                f"The launch at line {old_site.line} followed `{name}`, and the new one does not, so it would go "
                f"wrong when `{name}` changes. Write the geometry in terms of `{name}`, not of its value."
            )


def _lost_choices(before: LaunchNames, after: LaunchNames) -> list[str]:
    """What a caller or the build chose, and now has no effect. The gate itself varies what the kernel receives."""
    site = before.site
    passed = before.reads(*(each.text for each in site.arguments + site.template_arguments))
    of_block = before.choices(site.block.text) - _reads_for(before, after, after.site.block.text)
    others = before.choices(*_geometry(before)) - _reads_for(before, after, *_geometry(after))
    others = {name for name in others if not _is_tensor(before, name) and not _is_constant(before, name)}
    return sorted((of_block | others) - passed)


def _reads_for(before: LaunchNames, after: LaunchNames, *texts: str) -> set[str]:
    """What the texts depend on. Where the launch has moved into a helper, also what its callers pass for that."""
    names = after.reads(*texts)
    if after.function != before.function:
        for arguments in after.calls():
            names |= before.reads(
                *(text for name, text in zip(after.parameters, arguments, strict=False) if name in names)
            )
    return names


def _lost_constants(old: "_DeviceCode", new: "_DeviceCode") -> Iterator[str]:
    """Those that the kernel still needs the launch to follow, since it does not loop over them."""
    before, after = old.names, new.names
    has_shared = after.site.shared and after.value(after.site.shared.text) != 0
    was, now = before.reads(*_geometry(before)[: 3 if has_shared else 2]), after.reads(*_geometry(after))
    block = before.reads(before.site.block.text)
    follows_a_size = not old.needs.isdisjoint(now & was - block)
    for name in sorted(name for name in was & old.needs if _is_constant(before, name)):
        is_size = name not in block and not _divides(before, name) and not old.steps_by(name)
        if name in now:
            if is_size and _fixes_an_axis(before, after, name) and not new.strides:
                yield name
        elif (is_size or name in new.uses) and not new.loops_over(name, is_size and not follows_a_size):
            yield name


def _fixes_an_axis(before: LaunchNames, after: LaunchNames, name: str) -> bool:
    """Whether one of several axes that followed the name is now a number, as in `dim3(N / 32, 128)`."""
    old, new = (
        [each.reads(size) for size in each.sizes(each.site.grid.text) if size != "1"] for each in (before, after)
    )
    return sum(name in each for each in new) < sum(name in each for each in old) and new.count(set()) > old.count(set())


def _geometry(names: LaunchNames) -> list[str]:
    site = names.site
    return [each.text for each in (site.grid, site.block, site.shared) if each]


def _spelling(names: LaunchNames) -> tuple[list[str], set[str]]:
    geometry = _geometry(names)
    return [names.expanded(size) for each in geometry for size in names.sizes(each)], names.reads(*geometry)


def _is_tensor(names: LaunchNames, name: str) -> bool:
    """Its sizes reach the kernel through variables that are not integers alone, such as a struct's fields."""
    return bool(re.search(r"Tensor|[*&]", names.parameters.get(name, "")))


def _is_constant(names: LaunchNames, name: str) -> bool:
    """One that holds a number of its own, and is not just computed from others."""
    value = names.definition(name) or names.constant(name)
    if value is None:
        return names.is_compile_time(name)
    return names.value(name) is not None and not variables_in(without_casts(value))


def _divides(names: LaunchNames, name: str) -> bool:
    """Whether the grid has it as a tile or a count of items for each thread, and not as the size that it covers."""
    grid = names.expanded(" ; ".join(names.sizes(names.site.grid.text)))
    for division in re.finditer(r"/\s*(\(|\w+)|(?i:div\w*)\s*\([^,]*(,)", grid):
        if division[2]:
            divisor = grid[division.end() : closing(grid, grid.index("(", division.start()))]
        else:
            divisor = grid[division.start(1) : closing(grid, division.start(1))] if division[1] == "(" else division[1]
        if name in names.reads(divisor):
            return True
    return name not in names.reads(names.site.grid.text)


class _DeviceCode:
    """A kernel with its helpers, and the host's names that reach it."""

    def __init__(self, source: Source, kernel: Kernel, names: LaunchNames) -> None:
        symbols, site = symbols_of(recent_unit(source, kernel.project)), names.site
        pieces = symbols.needs(symbols.definition(kernel))
        self._code = only_code("\n".join(piece.device_text for piece in pieces))
        callable_pieces = (each for each in pieces if each.is_function or re.match(r"#\s*define\s+\w+\(", each.text))
        self._functions = {name for piece in callable_pieces for name in piece.names} - {kernel.name}
        self.names, self.strides = names, "gridDim" in self._code
        self._flows = [
            (each.name, names.reads(argument)) for each, argument in site.passed(kernel) if "*" not in each.type
        ]
        self.needs = set(variables_in(self._code)).union(*(sources for _, sources in self._flows))
        counts = Counter(re.findall(r"\w+", self._code))
        unused = {name for name, _ in self._flows if counts[name] < 2}
        self.uses = (counts.keys() - unused).union(*(sources for name, sources in self._flows if name not in unused))
        """What it needs, less what reaches only parameters that it ignores."""
        self.uses &= self.needs
        for start in re.finditer(r"\w+\s*[-+*/]?=(?!=)|#\s*define", self._code):
            if flow := _FLOW.match(self._code, start.start()):
                value = re.split(r",\s*\w+\s*=(?!=)", flow[2] or flow[4] or "")[0]
                self._flows.append((flow[1] or flow[3], set(variables_in(value))))
        loops = (self._code[each.end() : closing(self._code, each.end() - 1)] for each in _LOOP.finditer(self._code))
        self._loops = [header.split(";") for header in loops]

    def loops_over(self, name: str, must_spread: bool) -> bool:
        """Whether a loop runs up to it, so that the kernel covers it under any launch. With `must_spread`, only a
        loop that the threads share counts: a grid that follows no size at all leaves nothing else to cover it."""
        values, places = self._dependents({name}), self._dependents(_SPREAD)
        for header in self._loops:
            is_shared = self.strides or not places.isdisjoint(variables_in(" ".join(header)))
            if not values.isdisjoint(variables_in(header[len(header) // 2])) and (is_shared or not must_spread):
                return True
        if not self._functions or not self._loops or (must_spread and not self.strides):
            return False
        # A function's or a macro's loops know it by another name.
        calls = re.finditer(rf"\b(?:{'|'.join(self._functions)})\s*[<(]([^;{{]*)", self._code)
        return any(values.intersection(variables_in(each[1])) for each in calls)

    def steps_by(self, name: str) -> bool:
        """Whether it is the stride of a loop, as the size of a grid-stride loop's grid is."""
        values = self._dependents({name})
        return any(len(header) == 3 and values.intersection(variables_in(header[2])) for header in self._loops)

    def _dependents(self, names: Iterable[str]) -> set[str]:
        return closure(names, lambda source: (name for name, sources in self._flows if source in sources))
