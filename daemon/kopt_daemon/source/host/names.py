"""Turns one host function's expressions and calls into expressions over `Values`: macros expanded, names resolved.

What the host asks of the device is answered here too. With no card present, the answers are typical values.
"""

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from kopt_daemon.core.device import DeviceFacts
from kopt_daemon.core.hardware import DEFAULT_ARCH, DEFAULT_SHARED_BYTES, MAX_BLOCK_THREADS, MAX_GRID, WARP, arch_number
from kopt_daemon.source.declarations.declarators import DeclarationKind
from kopt_daemon.source.declarations.outline import Declaration
from kopt_daemon.source.declarations.statements import read_declaration
from kopt_daemon.source.declarations.symbols import declarations_of, initializers
from kopt_daemon.source.host.elsewhere import defined_elsewhere
from kopt_daemon.source.host.values import HostVariable, OccupancyQuery, Role, Values, is_placeholder
from kopt_daemon.source.preprocessing.macros import Macro, expand
from kopt_daemon.source.preprocessing.unit import Unit, including_unit
from kopt_daemon.source.text.brackets import strip_casts, template_arguments
from kopt_daemon.source.text.tokens import closing, identifiers, is_identifier, joined, tokens

MULTIPROCESSORS = re.compile(r"(?:num|n)_?sms?\b|\bsm_?count|multi_?proc", re.IGNORECASE)


def device_property(name: str, card: DeviceFacts) -> int | None:
    """For a `cudaDevAttr` constant, or a member of `cudaDeviceProp` or of a project's own copy of it."""
    major, minor = divmod(arch_number(card.arch) or arch_number(DEFAULT_ARCH), 10)
    shared = card.max_shared_bytes if card.is_gpu else card.limits.max_shared_bytes
    return {
        "multiprocessorcount": card.multiprocessors or card.limits.typical_multiprocessors,
        "maxthreadspermultiprocessor": card.limits.max_warps * WARP,
        "maxthreadsperblock": MAX_BLOCK_THREADS,
        "warpsize": WARP,
        "sharedmemperblock": DEFAULT_SHARED_BYTES,
        "maxsharedmemoryperblock": DEFAULT_SHARED_BYTES,
        "sharedmemperblockoptin": shared,
        "maxsharedmemoryperblockoptin": shared,
        "sharedmempermultiprocessor": card.shared_bytes_per_multiprocessor or shared,
        "maxsharedmemorypermultiprocessor": card.shared_bytes_per_multiprocessor or shared,
        "maxblockspermultiprocessor": card.blocks_per_multiprocessor or None,
        "l2cachesize": card.l2_bytes or None,
        "maxgriddimx": MAX_GRID[0],
        "major": major,
        "minor": minor,
    }.get("multiprocessorcount" if MULTIPROCESSORS.match(name) else re.sub("^cudaDevAttr|_", "", name).lower())


def occupancy_queries(function: str, arguments: list[str]) -> list[OccupancyQuery]:
    """What a runtime call stores through its leading pointer arguments."""
    rest = [*arguments[2:], "0", "0", "0"]
    if function.startswith("cudaOccupancyMaxActiveBlocksPerMultiprocessor"):
        return [OccupancyQuery("blocks", threads=rest[0], shared_bytes=rest[1])]
    if function.startswith("cudaOccupancyMaxPotentialBlockSize"):
        return [OccupancyQuery("grid", rest[2], rest[1]), OccupancyQuery("threads", rest[2], rest[1])]
    return []


_CAST_MEMBER = re.compile(
    r"(?<![\w>\])])\(\s*\(\s*(?:const\s+)?(?:int|int32_t)\s*\*\s*\)\s*(\(\s*)?(\w+(?:(?:->|\.)\w+)+)\s*(?(1)\)\s*)\)(?=\s*\[)"
)
"""As in `((const int*) node->settings)[2]`. The item is then one unknown value, and the array is none."""
_IF_NOT_NULL = re.compile(r"(?:\((\w+)\)|\b(\w+))\s*\?\s*\(?(?:\1|\2)\)?\s*(->[\w\[\]\s]+):\s*0\b")
"""`p ? p->size : 0`, which may be any size, as `p->size` may."""
_ALSO_STORED = re.compile(r"^\s*\w+\s*->\s*\w+\s*=(?!=)")
"""As in `int n = self->n = count`."""
_ARITHMETIC = {name: name for name in ("min", "max", "ceil_div", "log2", "log10", "pow")}
_ARITHMETIC |= {"MIN": "min", "MAX": "max", "ATenCeilDiv": "ceil_div"}
_KEYWORDS = frozenset({"if", "else", "for", "while"})
_SPELLED_OUT = {"and": "&&", "or": "||", "not": "!"}
_MATH = frozenset({"ceil", "floor", "sqrt", "round", "abs", "ceilf", "floorf", "sqrtf"})
_HOST_LIBRARIES = frozenset({"at", "torch", "c10", "thrust", "this", "atoi", "atol", "atof", "rand", "time", "new"})
_HOST_CALL = re.compile(r"cuda[A-Z]\w*|[mc]alloc|sto[a-z]+|strto[a-z]+|getenv")
_TYPED_POINTER = re.compile(r"\b(?:\w*data_ptr|data|device_vector) ?< ?(.+?) ?>")


class Names:
    """What each name means at one point of a host function."""

    def __init__(
        self, values: Values, unit: Unit, function: Declaration | None, offset: int, card: DeviceFacts
    ) -> None:
        self.values, self.unit, self.card = values, unit, card
        self.function = function.declarator.names[0] if function else ""
        self.scope = function.scope if function else ()
        self.locals: dict[str, HostVariable] = {}
        self.template_values: dict[str, str] = {}
        """What the caller wrote for each template parameter that is no type, by its symbol."""
        self.types: dict[str, str] = {}
        self.globals: dict[str, HostVariable | None] = {}
        self.sizes: Collection[str] = ()
        """What is passed whole as an argument. Such a macro stays a variable, so that it can become a dimension."""
        self.getters: dict[str, str] = {}
        """The member that each of a method's sibling methods returns."""
        self._is_includer = False
        self._macros = unit.main.macros_at(offset)
        self._opaque: dict[str, HostVariable] = {}

    def add(self, name: str, type: str, role: Role, value: str | None) -> HostVariable:
        return self.values.add("" if role == "global" else self.function, name, type, role, value)

    def bind(self, name: str, type: str, role: Role, value: str | None) -> HostVariable:
        """Makes the name mean a new variable from here on."""
        variable = self.locals[name] = self.add(name, type, role, value)
        return variable

    def forget_items(self, array: str) -> None:
        """For an array of numbers that code which kopt does not follow may have written."""
        for name in [name for name in self.locals if name.startswith(f"{array}[")]:
            self.bind(name, self.locals[name].type, "result", None)

    def type(self, text: str) -> str:
        words = expand(tokens(text), self._macros)
        return joined(self.types.get(word, word) for word in words)

    def translate(self, text: str) -> str:
        text = _IF_NOT_NULL.sub(r"\1\2\3", _ALSO_STORED.sub("", text))
        text = _CAST_MEMBER.sub(r"\2", text) if "[" in text else text
        words = [_SPELLED_OUT.get(word, word) for word in expand(tokens(text), self.expanded_macro)]
        return joined(self._translate([part for word in words for part in tokens(self.types.get(word, word))]))

    def expanded_macro(self, name: str) -> Macro | None:
        macro = self._macros(name)
        is_size = macro and name in self.sizes and macro.parameters is None and _is_number(macro.body)
        return None if is_size else macro

    def _translate(self, words: list[str]) -> Iterator[str]:
        index = 0
        while index < len(words):
            is_member = words[max(index - 1, 0)] in (".", "->")
            if is_identifier(words[index]) and words[index] not in _KEYWORDS and not is_member:
                name_end, end = chain_ends(words, index)
                yield from self._operand(words[index:name_end], words[name_end:end])
                index = end
            else:
                yield words[index]
                index += 1

    def _operand(self, name: list[str], suffix: list[str]) -> list[str]:
        text = joined(name + suffix)
        variable = self.lookup(name[0]) if len(name) == 1 else None
        if known := self.locals.get(text) or (None if suffix else variable):
            return [known.symbol]
        if suffix == ["(", ")"] and (member := self.locals.get(self.getters.get(joined(name), ""))):
            return [member.symbol]
        if variable and suffix[:1] == ["."] and (member_value := self._member(variable, suffix[1:])):
            return [member_value]
        if suffix[-2:-1] in (["."], ["->"]) and (queried := device_property(suffix[-1], self.card)) is not None:
            return [str(queried)]
        if name == ["sizeof"] and (pointee := self._pointee(suffix[1:-1])):
            return ["sizeof", "(", pointee, ")"]
        inner = list(self._translate(suffix[1:-1] if suffix[:1] == ["("] else suffix))
        is_call = not variable and suffix[:1] == ["("] and closing(suffix, 0) == len(suffix) - 1
        if is_call and not self._needs_host(name, inner):
            return [*self._callee(name), "(", *inner, ")"]
        if not suffix and (name[0] not in _HOST_LIBRARIES or name[-1] in ("Half", "BFloat16")):
            return [name[0], *self._translate_arguments(name[1:])]
        opaque = self._opaque_value(text, variable, inner)
        opaque.arguments = tuple(self.values.reads(" ".join(inner))) if "(" in suffix else ()
        return [opaque.symbol]

    def _pointee(self, words: list[str]) -> str | None:
        """The type of `*p` or `p[0]`."""
        name = words[1] if words[:1] == ["*"] and len(words) == 2 else words[0] if words[1:2] == ["["] else ""
        variable = self.lookup(name)
        return variable.type.removesuffix("*").strip() if variable and variable.type.endswith("*") else None

    def _translate_arguments(self, rest: list[str]) -> list[str]:
        """The `<...>::member` after a name, in which only the template's arguments can be variables."""
        known = (self.lookup(word) if before != "::" else None for before, word in zip(["", *rest], rest, strict=False))
        return [variable.symbol if variable else word for variable, word in zip(known, rest, strict=True)]

    def _callee(self, name: list[str]) -> list[str]:
        path = name[: name.index("<")] if "<" in name else name
        from_library = path[0] in ("std", "cuda", "at") or not any(declarations_of(self.unit, path[-1]))
        if from_library and path[-1] in _ARITHMETIC:
            return ["kopt", "::", _ARITHMETIC[path[-1]]]
        return path[-1:] if from_library and path[-1] in _MATH else [name[0], *self._translate_arguments(name[1:])]

    def _needs_host(self, name: list[str], arguments: list[str]) -> bool:
        if name[-1] in _ARITHMETIC or name[0].endswith("_cast") or name[0] in ("sizeof", "dim3"):
            return False
        takes_memory = any("*" in variable.type for variable in self.values.reads(" ".join(arguments)))
        takes_text = any(word.startswith('"') for word in arguments)
        declared = [each.declarator for _, each in declarations_of(self.unit, name[0], DeclarationKind.FUNCTION)]
        has_no_body = not any(each.has_body for each in declared) and (declared or not arguments) and len(name) == 1
        is_library = name[0] in _HOST_LIBRARIES or _HOST_CALL.fullmatch(name[-1])
        is_unknown = has_no_body and not defined_elsewhere(self.unit, name[0])
        return bool(takes_memory or takes_text or is_unknown or is_library)

    def _opaque_value(self, text: str, owner: HostVariable | None, inner: list[str]) -> HostVariable:
        owner = owner or next(iter(self.values.reads(" ".join(inner))), None)
        identity = f"{text} {owner and owner.symbol}"
        if identity not in self._opaque:
            holder = owner.owner if owner and owner.owner else owner
            container = holder.type if holder and "data" in text else ""
            pointee = _TYPED_POINTER.search(text) or _TYPED_POINTER.search(container)
            self._opaque[identity] = self.add(text, f"{pointee[1]}*" if pointee else "auto", "opaque", None)
            self._opaque[identity].owner = owner
        return self._opaque[identity]

    def _member(self, struct: HostVariable, path: list[str]) -> str | None:
        """The item that initializes it, so that each member reads only its own inputs; else the compiler's answer."""
        root, type = self.values.root(struct.symbol) or struct, self.values.type_of(struct.symbol) or ""
        item = initializers(self.unit, type, root.value or "").get(path[0])
        if item and (len(path) == 1 or path[2:] in (["x"], ["y"], ["z"])):
            member = self._opaque_value(f"{root.name}.{path[0]}", root, [])
            member.value = item
            return member.symbol if len(path) == 1 else f"dim3({member.symbol}).{path[2]}"
        is_computed = root.value and re.match(r"\w+\(", root.value) and not item and "(" not in path
        if is_computed or type in ("dim3", "uint3"):
            return joined([struct.symbol, *self._translate([".", *path])])
        return None

    def lookup(self, name: str) -> HostVariable | None:
        if name in self.locals or not is_identifier(name):
            return self.locals.get(name)
        if name not in self.globals:
            self.globals[name] = None
            self.globals[name] = self._global(name)
        return self.globals[name]

    def _global(self, name: str) -> HostVariable | None:
        if macro := self._macros(name):
            return self.add(name, "auto", "global", joined(macro.body)) if name in self.sizes else None
        for file, declaration in declarations_of(self.unit, name):
            text = file.code[declaration.start : declaration.end].rstrip("; \r\n")
            in_scope = self.scope[: len(declaration.scope)] == declaration.scope
            if declaration.kind is not DeclarationKind.VARIABLE or declaration.declarator.template or not in_scope:
                continue
            for declared in read_declaration(re.sub(r"\b__(device|constant|managed)__\b", "", text)):
                if declared.name == name:
                    shadowing, self.locals = self.locals, {}
                    value = self.translate(declared.value) if declared.value else None
                    self.locals = shadowing
                    value = value if declared.constant else self._queried(name) or value
                    variable = self.add(name, self.type(declared.type), "global", value)
                    variable.is_typical = not declared.constant and _is_reassigned(name, self.unit.main.code)
                    if not declared.constant and is_placeholder(variable, self.unit.main.code):
                        variable.value = None
                    return variable
        return self._includers(name)

    def _includers(self, name: str) -> HostVariable | None:
        """A variable of the file that includes this one. Its constants are the compiler's to find."""
        top = None if self._is_includer or any(declarations_of(self.unit, name)) else including_unit(self.unit)
        for file, each in declarations_of(top, name, DeclarationKind.VARIABLE) if top else ():
            if top and {"const", "constexpr"}.isdisjoint(identifiers(file.code[each.start : each.end])):
                names = Names(self.values, top, None, len(top.main.code), self.card)
                names._is_includer = True
                return None if each.declarator.on_device else names.lookup(name)
        return None

    def _queried(self, name: str) -> str | None:
        """The device property that some set-up function stores in a global."""
        assignment = re.compile(rf"\b{re.escape(name)}\s*=\s*\w+(?:\.|->)(\w+)\s*;")
        members = (member for file in self.unit.files if name in file.code for member in assignment.findall(file.code))
        return next((str(value) for member in members if (value := device_property(member, self.card))), None)


def _is_reassigned(name: str, code: str) -> bool:
    return bool(re.search(rf"[;{{}})]\s*{re.escape(name)}\s*[-+*/]?=(?!=)|[(,]\s*&\s*{re.escape(name)}\s*[,)]", code))


def _is_number(body: tuple[str, ...]) -> bool:
    """Whether a macro's body is literal arithmetic that reads the same in parentheses."""
    is_whole = len(body) == 1 or (body[:1] == ("(",) and closing(body, 0) == len(body) - 1) or set(body[1::2]) == {"*"}
    return is_whole and not any(map(is_identifier, body))


def chain_ends(words: list[str], start: int) -> tuple[int, int]:
    """Where a qualified name ends, and where the members, calls and subscripts after it end."""
    index, name_end = start + 1, None
    while index < len(words):
        word, following = words[index], "".join(words[index + 1 : index + 2])
        if word in (".", "->", "(", "[") and name_end is None:
            name_end = index
        if word in ("::", ".", "->") and is_identifier(following):
            index += 3 if following == "template" else 2
        elif word in ("(", "[") or (word == "<" and _opens_template(words, index)):
            index = closing(words, index) + 1
        else:
            break
    return name_end or index, index


def _opens_template(words: list[str], opening: int) -> bool:
    end = closing(words, opening)
    inside = words[opening:end]
    is_closed = words[end] == ">" and words[end + 1 : end + 2] in (["("], ["::"])
    return is_closed and {"&&", "||", "?", ";"}.isdisjoint(inside) and inside.count("(") == inside.count(")")


class HostMemset(NamedTuple):
    pointer: str
    value: str
    size: str | None
    """None for the whole buffer."""


class OptIn(NamedTuple):
    """A call that sets a kernel's most dynamic shared memory."""

    name: str
    template_arguments: tuple[str, ...]
    size: str
    conditions: tuple[str, ...] = ()


def read_opt_in(arguments: list[str], names: Names) -> OptIn | None:
    """From the arguments of `cudaFuncSetAttribute`."""
    if len(arguments) != 3 or "MaxDynamicSharedMemorySize" not in arguments[1]:
        return None
    instance = strip_casts(re.sub(r"^\([^()]*\)\s*&", "", arguments[0]))[0].removeprefix("&")
    name = instance.partition("<")[0].rpartition("::")[2].strip()
    return OptIn(name, tuple(map(names.translate, template_arguments(instance))), names.translate(arguments[2]))
