"""Finds the recipes that fit a kernel, by what it computes and not by any name."""

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from kopt_daemon.core.build import CompiledKernel
from kopt_daemon.core.errors import InputError
from kopt_daemon.core.shape import Shape
from kopt_daemon.core.source import Kernel, Source
from kopt_daemon.search.recipes.atomics import recognize_histogram, recognize_reduce
from kopt_daemon.search.recipes.attention import recognize_attention
from kopt_daemon.search.recipes.catalogue import Recipe, Values, recipes
from kopt_daemon.search.recipes.gemm import recognize_gemm
from kopt_daemon.search.recipes.loop_forms import with_plain_loops
from kopt_daemon.search.recipes.reading import KernelReading
from kopt_daemon.search.recipes.row_sums import recognize_scan, recognize_sparse_rows
from kopt_daemon.search.recipes.rows import recognize_rows
from kopt_daemon.search.recipes.stencil import recognize_stencil
from kopt_daemon.search.recipes.writing import RecipeWriter
from kopt_daemon.search.tuner.effects import names_in
from kopt_daemon.search.tuner.space import tuning_start
from kopt_daemon.source.edits.launch_names import LaunchNames
from kopt_daemon.source.launches.sites import every_launch_site
from kopt_daemon.source.text.brackets import replace_names

_RECOGNIZERS: dict[str, Callable[[KernelReading], Values | None]] = {
    "gemm": recognize_gemm,
    "attention": recognize_attention,
    "stencil": recognize_stencil,
    "scan": recognize_scan,
    "sparse-rows": recognize_sparse_rows,
    "rows": recognize_rows,
    "reduce": recognize_reduce,
    "histogram": recognize_histogram,
}
"""By operation. Packed weights have too many layouts to be recognized, so a model fills in that recipe."""


@dataclass(frozen=True)
class RecipeEdit:
    recipe: Recipe
    constants: dict[str, int]
    source: Source

    @property
    def method(self) -> str:
        return f"recipe {self.recipe.name}, {', '.join(f'{name} {value}' for name, value in self.constants.items())}"

    @property
    def parameters(self) -> dict[str, str]:
        """Under the recipe's name, so that a rejection counts against its other variants and no other recipe."""
        return {self.recipe.name: ",".join(map(str, self.constants.values()))}

    @property
    def reasoning(self) -> str:
        return f"{self.recipe.summary} {self.recipe.note}".strip()


def may_fit(source: Source, kernel: Kernel) -> bool:
    """Whether it has a loop or an atomic sum, which every recognizer needs."""
    return bool(re.search(r"\b(for|atomicAdd)\b", source.text[kernel.span.start : kernel.span.end]))


def recognized(reading: KernelReading) -> dict[str, Values]:
    """The parameters of each operation whose preconditions the kernel meets."""
    return {name: values for name, recognize in _RECOGNIZERS.items() if (values := recognize(reading))}


class RecipeBook:
    """The recipes, as they apply to one kernel."""

    def __init__(self, original: CompiledKernel, shape: Shape, on_gpu: bool = True) -> None:
        self.recipes = {name: each for name, each in recipes().items() if on_gpu or not each.has_ptx}
        """Those that the device can run."""
        self._original, self._shape = original, shape
        self._sites = every_launch_site(original.source, original.kernel)
        self.is_usable = bool(self._sites) and not original.builds[0].plan.fixed_geometry
        """Each recipe chooses its own launch."""

    @cached_property
    def operations(self) -> dict[str, Values]:
        """What the kernel computes, with the parameters. The gate still judges each result."""
        original = self._original
        if not self.is_usable or not may_fit(original.source, original.kernel):
            return {}
        start = tuning_start(original, self._shape)
        names, fields = LaunchNames(self._sites[0], original.kernel), {b: a for a, b in start.form.fields.items()}
        own = {each.name for each in original.kernel.parameters + original.kernel.template_parameters}

        def constant(text: str) -> int | None:
            return None if names_in(text) & {*own, *names.locals, *start.draft.body.types} else names.value(text)

        reading = KernelReading(with_plain_loops(start.draft), names.sizes(self._sites[0].grid.text), constant)
        found = recognized(reading)
        return {name: {key: replace_names(text, fields) for key, text in each.items()} for name, each in found.items()}

    @cached_property
    def fitting(self) -> list[Recipe]:
        """Those that need no parameter, and suit the kernel's types and the GPU."""
        found = []
        for recipe in (each for each in self.recipes.values() if each.operation in self.operations):
            with suppress(InputError):
                found += [recipe] * bool(self._writer(recipe, {}).variants())
        return found

    def likely(self, traits: Collection[str]) -> list[Recipe]:
        """Those that may fit a kernel that is not recognized."""
        is_open = self.is_usable and not self.fitting
        return [each for each in self.recipes.values() if is_open and set(each.traits) <= set(traits)]

    def edits(self, name: str, given: Values) -> list[RecipeEdit]:
        """One for each variant. `given` replaces what was recognized. An `InputError` says why there is none."""
        if name not in self.recipes:
            raise InputError(f"There is no recipe `{name[:40]}`. Use: {', '.join(self.recipes)}.")
        writer = self._writer(self.recipes[name], given)
        if not (variants := writer.variants()):
            raise InputError(
                f"The recipe {name} does not suit this kernel's types or this GPU. {writer.recipe.summary}"
            )
        return [RecipeEdit(writer.recipe, each, writer.write(each)) for each in variants]

    def fitting_edits(self) -> list[RecipeEdit]:
        found = []
        for recipe in self.fitting:
            with suppress(InputError):  # Such as a launch that does not spell out a size.
                found += self.edits(recipe.name, {})
        return found

    def _writer(self, recipe: Recipe, given: Values) -> RecipeWriter:
        return RecipeWriter(self._original, self._shape, recipe, {**self.operations.get(recipe.operation, {}), **given})
