"""What the names in a launch stand for, and how an expression in the kernel's names is written at that launch."""

import re
from functools import cached_property

from kopt_daemon.core.base import closure
from kopt_daemon.core.expression import try_evaluate
from kopt_daemon.core.source import Kernel
from kopt_daemon.source.declarations.declarators import DeclarationKind
from kopt_daemon.source.declarations.statements import read_declaration
from kopt_daemon.source.declarations.symbols import Piece, parameters_of, symbols_of
from kopt_daemon.source.edits.geometry_locals import (
    MUTATIONS,
    Local,
    code_before_use,
    declared_locals,
    keeps_value,
    may_change,
)
from kopt_daemon.source.launches.sites import LaunchSite
from kopt_daemon.source.preprocessing.macros import parse_macro
from kopt_daemon.source.preprocessing.unit import recent_unit
from kopt_daemon.source.text.brackets import (
    is_wrapped,
    read_call,
    replace_names,
    split_list,
    variables_in,
    without_casts,
    wrapped,
)
from kopt_daemon.source.text.lines import apply_replacements
from kopt_daemon.source.text.tokens import spell, tokens

_POSTFIX = re.compile(r"[\w.:]+(->\w+|\.\w+|\([^()]*\)|\[[^\[\]]*\])*")
AXES = "xyz"
_READS_INPUT = re.compile(r"\b(ato[ilf]+|sto[iul]+|strto\w+|getenv)\s*\(")
_MEMBER = re.compile(r"(?<![\w.>])(\w+)\s*\.\s*([xyz])\b")
_MAX_DEPTH = 20


class LaunchNames:
    def __init__(self, site: LaunchSite, kernel: Kernel) -> None:
        self.site, self._unit = site, recent_unit(site.source, kernel.project)
        self._code, self._at = self._unit.main.code, site.span.start
        function = self._unit.declaration_at(self._at)
        found = declared_locals(self._code, (function.start, function.end)) if function else []
        self.locals = {each.name: each for each in found if each.declarator[1] <= self._at < each.scope_end}
        self._signature = self._code[function.start : function.body] if function else ""
        self.parameters = {each.name: each.type for each in parameters_of(function) if each} if function else {}
        self.function = function.declarator.names[0] if function and function.declarator.names else ""

    def calls(self) -> list[list[str]]:
        """The arguments of each call of the launching function that stands below the launch."""
        found = re.compile(rf"\b{re.escape(self.function)}\b").finditer(self._code, self._at) if self.function else ()
        return [arguments for each in found if (arguments := read_call(self._code, each.end())[1])]

    def sizes(self, text: str) -> tuple[str, ...]:
        """A grid's or a block's x, y and z, each as an expression that is valid at the launch."""
        text = " ".join(text.split())
        if self.is_dim3(text):
            return self._members(text)
        inner = text.removeprefix("dim3").strip()
        is_list = inner.startswith("{") or (text.startswith("dim3") and is_wrapped(inner))
        listed = split_list(inner[1:-1]) if is_list else [text]
        return (*listed, "1", "1", "1")[:3]

    def is_dim3(self, name: str) -> bool:
        if local := self.locals.get(name):
            return local.type == "dim3" or local.value.startswith("dim3")
        piece = self._piece(name)
        declared = self.parameters.get(name) or (piece.text.partition(name)[0] if piece else "")
        return "dim3" in declared

    def definition(self, name: str) -> str | None:
        """The expression that an integer variable of the launcher, or a `block.x`, still equals at the launch."""
        if member := _MEMBER.fullmatch(name):
            size = self._members(member[1])[AXES.index(member[2])] if self.is_dim3(member[1]) else name
            return None if _MEMBER.fullmatch(size) and size.startswith(f"{member[1]}.") else size
        local = self.locals.get(name)
        if local is None or self.is_dim3(name) or _READS_INPUT.search(local.value):
            return None
        value = " ".join(local.value.split())
        is_direct = self._code[slice(*local.declarator)].removeprefix(name).lstrip().startswith(("(", "{"))
        return self._last_value(local, None, value[1:-1] if is_direct else value)

    def expanded(self, text: str, constants: bool = False, depth: int = 0) -> str:
        """With the launcher's variables, and perhaps the file's constants, replaced by what they stand for."""

        def inner(name: str) -> str:
            value = self.definition(name) or (self.constant(name) if constants else None)
            return name if value is None or depth > _MAX_DEPTH else wrapped(self.expanded(value, constants, depth + 1))

        text = _MEMBER.sub(lambda member: inner(member[0]), text)
        return replace_names(text, {name: inner(name) for name in set(variables_in(text))})

    def value(self, text: str) -> int | None:
        number = try_evaluate(without_casts(re.sub(r"\((?:float|double)\)", "", self.expanded(text, True))))
        return int(number) if number is not None and number == int(number) else None

    def constant(self, name: str) -> str | None:
        """The value of a macro or a constant outside the launcher."""
        piece = self._piece(name)
        return constant_value(piece, name) if piece else None

    def is_compile_time(self, name: str) -> bool:
        """Whether it is an enumerator, or a number among the launcher's template parameters."""
        enums = (each for each in symbols_of(self._unit).named(name) if re.match(r"(typedef\s+)?enum\b", each.text))
        return any(enums) or bool(re.search(rf"\btemplate\s*<[^>]*\b(int|unsigned|\w+_t)\s+{name}\b", self._signature))

    def reads(self, *texts: str) -> set[str]:
        """Every name that the texts depend on, through the launcher's variables and the file's constants."""
        return closure(variables_in(" ".join(texts)), self._sources)

    def _sources(self, name: str) -> list[str]:
        if local := self.locals.get(name):
            return variables_in(" ".join(local.expressions))
        piece = self._piece(name)
        return variables_in(constant_value(piece, name) or _macro_body(piece)) if piece else []

    def choices(self, *texts: str) -> set[str]:
        """Of the names that the texts depend on, those that a caller, the command line or the build chooses."""
        return {name for name in self.reads(*texts) if self._is_chosen(name)}

    def _is_chosen(self, name: str) -> bool:
        if local := self.locals.get(name):
            return _READS_INPUT.search(" ".join(local.expressions)) is not None
        if name in self.parameters:
            return True
        piece = self._piece(name)
        if piece is None:
            return False
        if piece.declaration:
            return constant_value(piece, name) is None and not re.search(r"\bconst(expr)?\b", piece.text)
        is_flag = piece.file in self._unit.preludes
        return is_flag or re.search(rf"(#\s*ifndef\s+|defined\W+){name}\b", piece.file.text) is not None

    def _piece(self, name: str) -> Piece | None:
        return None if name in self.locals or name in self.parameters else self._pieces.get(name)

    @cached_property
    def _pieces(self) -> dict[str, Piece]:
        """The macros and variables that are declared above the launch."""
        return {
            name: piece
            for piece in symbols_of(self._unit).pieces
            if piece.declaration is None or piece.kind is DeclarationKind.VARIABLE
            if piece.file is not self._unit.main or piece.start < self._at
            for name in piece.names
        }

    def _members(self, name: str) -> tuple[str, ...]:
        local = self.locals.get(name)
        opaque = tuple(f"{name}.{axis}" for axis in AXES)
        if local is None or any(not each.member for each in local.assignments if each.span[0] < self._at):
            return opaque
        value = local.value.strip()
        is_direct = self._code[slice(*local.declarator)].removeprefix(name).lstrip().startswith("(")
        first = self.sizes(f"dim3{value or '()'}" if is_direct or not value else value)
        if len(set(first[1:])) == 1 and re.fullmatch(r"[\w:]+\s*\(.*\)", value) and not value.startswith("dim3"):
            return opaque  # A function may return all three sizes.
        members = (self._last_value(local, axis, size) for axis, size in zip(AXES, first, strict=True))
        return tuple(size or whole for size, whole in zip(members, opaque, strict=True))

    def _last_value(self, local: Local, member: str | None, first: str) -> str | None:
        earlier = [each for each in local.assignments if each.span[0] < self._at]
        own = [each for each in earlier if each.member == member]
        start = local.declarator[1]
        rest = code_before_use(self._code, local, start, self._at)
        known = [(each.span[0] - start, each.span[1] - start, "") for each in earlier]
        if may_change(apply_replacements(rest, known), local.name) or not all(each.is_plain for each in own):
            return None
        value, start = (" ".join(own[-1].expressions[0].split()), own[-1].span[1]) if own else (first, start)
        is_current = local.name not in variables_in(value) and keeps_value(self._code, value, local, self._at, start)
        return value if value and is_current else None


def _macro_body(piece: Piece) -> str:
    """Of a macro with parameters, less those."""
    match = None if piece.declaration else re.search(r"\(([^)]*)\)(.*)", piece.text, re.DOTALL)
    return replace_names(match[2], dict.fromkeys(variables_in(match[1]), "0")) if match else ""


def _with_visible_constants(expression: str, kernel: Kernel, site: LaunchSite) -> str:
    """A constant gets its namespace where the launch stands outside it, and its value where the launch's file
    does not include the kernel's."""
    home = next(view for view in site.source.views() if view.path == kernel.file)
    symbols, unit = symbols_of(recent_unit(home, kernel.project)), recent_unit(site.source, kernel.project)
    launcher = unit.declaration_at(site.span.start)
    scope = launcher.scope if launcher else ()
    own_scope = tuple(kernel.qualified_name.split("::")[:-1])

    def spelled(text: str, taken: frozenset[str]) -> str:
        replacements = {}
        for name in set(variables_in(text)) - taken:
            named = (each for each in reversed(symbols.named(name)) if own_scope[: len(each.scope)] == each.scope)
            if (piece := next(named, None)) is None or (value := constant_value(piece, name)) is None:
                continue
            if not any(seen.fingerprint == piece.fingerprint for seen in symbols_of(unit).named(name)):
                replacements[name] = wrapped(spelled(value, taken | {name}))
            elif scope[: len(piece.scope)] != piece.scope and f"::{name}" not in text:
                replacements[name] = "::".join((*piece.scope, name))
        return replace_names(text, replacements)

    return spelled(expression, frozenset(each.name for each in kernel.parameters + kernel.template_parameters))


def constant_value(piece: Piece, name: str) -> str | None:
    if piece.declaration is None:
        macro = parse_macro(piece.file.text[piece.start : piece.end].partition("define")[2].strip())
        return spell(macro.body) if macro and macro.body and macro.parameters is None else None
    if piece.kind is not DeclarationKind.VARIABLE:
        return None
    declared = read_declaration(piece.file.code[piece.start : piece.end].rstrip("; \r\n"))
    return next((each.value for each in declared if each.name == name and each.constant), None)


def at_site(expression: str, kernel: Kernel, site: LaunchSite) -> str | None:
    """An expression in the kernel's parameter names, in terms of the call's own arguments; None if it has none."""
    expression = _with_visible_constants(expression, kernel, site)
    given = {parameter.name: argument for parameter, argument in site.passed(kernel)}
    needed = {each.name for each in kernel.parameters + kernel.template_parameters} & set(variables_in(expression))
    if any(name not in given or not MUTATIONS.isdisjoint(tokens(given[name])) for name in needed):
        return None
    values = {name: " ".join(given[name].split()) for name in needed}
    if expression.strip() in values:
        return values[expression.strip()]
    types = {each.name for each in kernel.template_parameters if each.type in ("typename", "class")}
    bare = {name for name, value in values.items() if name in types or _POSTFIX.fullmatch(value)}
    spelled = {name: text if name in bare else wrapped(text) for name, text in values.items()}
    # `min(n, 1024)` does not compile once `n` is a tensor's `numel()`, which is wider than the parameter.
    for each in kernel.parameters if re.search(r"\b(min|max)\s*\(", expression) else ():
        kind = re.sub(r"\bconst\b", "", each.type).strip()
        if each.name in values and re.fullmatch(r"[\w ]+", kind) and not _is_declared_as(values[each.name], kind, site):
            spelled[each.name] = f"({kind}){spelled[each.name]}"
    return replace_names(expression.strip(), spelled)


def _is_declared_as(argument: str, kind: str, site: LaunchSite) -> bool:
    declared = re.findall(rf"(\w+)\s+{re.escape(argument)}\s*[=,;)]", site.source.text[: site.span.start])
    return declared[-1:] == kind.split()[-1:]
