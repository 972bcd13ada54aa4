"""A kernel part-way through the tuner's transformations."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from kopt_daemon.search.tuner.body import KernelBody, unused_name
from kopt_daemon.search.tuner.layout import GridLayout
from kopt_daemon.search.tuner.number_types import NumberTypes
from kopt_daemon.source.text.lines import Replacement, apply_replacements


@dataclass(frozen=True)
class KernelDraft:
    kernel: str
    """The definition in its normal form, with `\\n` line ends."""
    layout: GridLayout | None
    """None where the launch may not change, or is not understood."""
    file: str
    """The whole file, whose names new ones must avoid."""
    bins: Mapping[str, tuple[str, int]] = field(default_factory=dict)
    """The buffers whose length is a constant that the user's code states: as the kernel can write it, and its value."""
    item_bytes: Mapping[str, int] = field(default_factory=dict)
    """The size of what each pointer parameter points to."""
    helpers: str = ""
    """The functions, macros and constants that the kernel uses, without comments."""
    block: tuple[int, ...] = (1, 1, 1)
    """The block as written, known also where the launch may not change. Empty if it is not."""
    constants: tuple[str, ...] = ()
    """Declarations to put above the kernel."""
    instances: Mapping[str, frozenset[str]] = field(default_factory=dict)
    """The arguments that each of its template parameters is given."""
    has_own_buffers: bool = False
    """Whether every launch gives each pointer parameter an allocation of its own."""

    @cached_property
    def body(self) -> KernelBody:
        return KernelBody(self.kernel, self.helpers)

    @cached_property
    def types(self) -> NumberTypes:
        return NumberTypes(self.body, self.instances, "\n".join(self.constants))

    def edited(self, *edits: Replacement) -> "KernelDraft":
        return replace(self, kernel=apply_replacements(self.kernel, edits))

    @cached_property
    def macros(self) -> str:
        """The names of macros, which would replace a new name even where the kernel does not use them."""
        return " ".join(re.findall(r"#\s*define\s+(\w+)", f"{self.file}\n{self.helpers}"))

    @property
    def generic(self) -> str:
        """A name for a new template's type."""
        return unused_name("T", self.macros)

    def local_name(self, name: str) -> str:
        return unused_name(name, f"{self.kernel} {self.macros}")

    def with_constant(self, name: str, value: int) -> tuple["KernelDraft", str]:
        return self.with_declaration(name, lambda free: f"constexpr int {free} = {value};")

    def with_declaration(self, name: str, declare: Callable[[str], str]) -> tuple["KernelDraft", str]:
        if declare(first := unused_name(name, f"{self.file}\n{self.helpers}")) in self.constants:
            return self, first
        name = unused_name(name, "\n".join((self.file, self.helpers, *self.constants)))
        return replace(self, constants=(*self.constants, declare(name))), name
