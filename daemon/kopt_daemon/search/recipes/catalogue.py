"""The recipes and their parameters, as recipes.toml lists them."""

import re
import tomllib
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from kopt_daemon.core.base import Frozen
from kopt_daemon.core.errors import InputError

Values = Mapping[str, str]
"""What a recipe's parameters are bound to: C++ in the kernel's own names."""


class RecipeParameter(Frozen):
    means: str = ""
    """Empty for the name of a variable that other parameters use, which a model need not choose."""
    default: str | None = None


class RecipeVariant(Frozen):
    constants: dict[str, int]
    when: str = "true"


class Recipe(Frozen):
    name: str
    operation: str
    summary: str
    parameters: dict[str, RecipeParameter]
    variants: tuple[RecipeVariant, ...]
    """Tile sizes and the like, the best for large problems first."""
    traits: tuple[str, ...]
    """A kernel that has them all may be this operation, even if it is not recognized."""
    needs: str = "true"
    has_ptx: bool = False
    """Whether it has inline PTX, which the CPU device cannot run."""
    note: str = ""
    """What the user must know before merging it."""

    def completed(self, values: Values) -> dict[str, str]:
        """With the defaults. An `InputError` names what is missing or unknown."""
        if unknown := [name for name in values if name not in self.parameters]:
            raise InputError(f"The recipe {self.name} has no parameter `{unknown[0][:40]}`. See `lookup`.")
        if any(re.search(r"#|%:", each) for each in values.values()):
            raise InputError("A recipe's parameter may hold no preprocessor directive.")
        defaults = {name: each.default for name, each in self.parameters.items() if each.default is not None}
        if missing := [name for name in self.parameters if name not in defaults and not values.get(name)]:
            raise InputError(f"The recipe {self.name} needs these parameters for this kernel: {', '.join(missing)}.")
        return {**defaults, **values}


@cache
def recipes() -> dict[str, Recipe]:
    listed = tomllib.loads(Path(__file__).with_name("recipes.toml").read_text("utf-8"))
    found = {}
    for entry in listed["recipe"]:
        variants = [{"when": each.pop("when", "true"), "constants": each} for each in entry["variants"]]
        parameters = listed["operation"][entry["operation"]]
        found[entry["name"]] = Recipe.model_validate({**entry, "variants": variants, "parameters": parameters})
    return found
