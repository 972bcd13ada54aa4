"""Finds the recipes that fit a kernel, by what it computes and not by any name."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from kopt_daemon.core.build import CompiledKernel
from kopt_daemon.core.errors import InputError
from kopt_daemon.core.shape import Shape
from kopt_daemon.core.source import Source
from kopt_daemon.search.recipes.attention import recognize_attention
from kopt_daemon.search.recipes.catalogue import Recipe, Values, recipes
from kopt_daemon.search.recipes.gemm import recognize_gemm
from kopt_daemon.search.recipes.reading import KernelReading
from kopt_daemon.search.recipes.rows import recognize_rows, recognize_scan
from kopt_daemon.search.recipes.stencil import recognize_stencil
from kopt_daemon.search.recipes.writing import RecipeWriter
from kopt_daemon.search.tuner.body import mentions
from kopt_daemon.search.tuner.space import tuning_start
from kopt_daemon.source.edits.launch_names import LaunchNames
from kopt_daemon.source.launches.sites import every_launch_site
from kopt_daemon.source.text.brackets import replace_names

_RECOGNIZERS: dict[str, Callable[[KernelReading], Values | None]] = {
    "gemm": recognize_gemm,
    "attention": recognize_attention,
    "stencil": recognize_stencil,
    "scan": recognize_scan,
    "rows": recognize_rows,
}
"""By operation. The tuner's own transformations come near the others' recipes, which are left to the model."""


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


class RecipeBook:
    """The recipes, as they apply to one kernel."""

    def __init__(self, original: CompiledKernel, shape: Shape) -> None:
        self._original, self._shape = original, shape
        self._sites = every_launch_site(original.source, original.kernel)
        self.is_usable = bool(self._sites) and not original.builds[0].plan.fixed_geometry
        """Each recipe chooses its own launch."""

    @cached_property
    def operations(self) -> dict[str, Values]:
        """What the kernel seems to compute, with the parameters. Only the gate can say that it does."""
        original, span = self._original, self._original.kernel.span
        if not self.is_usable or not mentions(original.source.text[span.start : span.end], "for"):
            return {}
        start = tuning_start(original, self._shape)
        grid = LaunchNames(self._sites[0], original.kernel).sizes(self._sites[0].grid.text)
        reading, fields = KernelReading(start.draft, grid), {name: field for field, name in start.form.fields.items()}
        found = ((name, recognize(reading)) for name, recognize in _RECOGNIZERS.items())
        return {name: {key: replace_names(text, fields) for key, text in each.items()} for name, each in found if each}

    @cached_property
    def fitting(self) -> list[Recipe]:
        """Those that need no parameter, and suit the kernel's types and the GPU."""
        found = []
        for recipe in (each for each in recipes().values() if each.operation in self.operations):
            with suppress(InputError):
                found += [recipe] * bool(self._writer(recipe, {}).variants())
        return found

    def likely(self, traits: Collection[str]) -> list[Recipe]:
        """Those that may fit a kernel that is not recognized."""
        is_open = self.is_usable and not self.fitting
        return [each for each in recipes().values() if is_open and set(each.traits) <= set(traits)]

    def edits(self, name: str, given: Values) -> list[RecipeEdit]:
        """One for each variant. `given` replaces what was recognized. An `InputError` says why there is none."""
        if name not in recipes():
            raise InputError(f"There is no recipe `{name[:40]}`. Use: {', '.join(recipes())}.")
        writer = self._writer(recipes()[name], given)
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
        return RecipeWriter(self._original, recipe, {**self.operations.get(recipe.operation, {}), **given})
