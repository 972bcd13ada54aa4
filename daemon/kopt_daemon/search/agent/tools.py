"""The agent's tools. A class's docstring and fields are what the model reads, in a search and over MCP."""

from collections.abc import Iterable
from typing import Any, ClassVar

from pydantic import ConfigDict, Field, ValidationError

from kopt_daemon.core.base import Frozen
from kopt_daemon.core.errors import InputError
from kopt_daemon.llm.messages import ToolCall, ToolSpec


class ToolCallError(InputError):
    """The call is at fault, so the model is told and the run goes on."""


class Tool(Frozen):
    # A model may write the version 1.2 as a number.
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True, coerce_numbers_to_str=True)
    name: ClassVar[str]
    read_only: ClassVar[bool] = True

    @classmethod
    def spec(cls) -> ToolSpec:
        schema = cls.model_json_schema()
        parameters = _flat(schema, schema.get("$defs", {}))
        return ToolSpec(name=cls.name, description=parameters.pop("description"), parameters=parameters)


class VersionTool(Tool):
    version: str = ""
    """Such as 1.3, best or original. Default: your current version."""


class Substitution(Frozen):
    old: str
    new: str


class EditTool(VersionTool):
    """Make a new version from `version`, with `code`, `replace` or both. One call compiles it, verifies it against the
    original, times it, and profiles it if it is competitive. The new version becomes your current one, even if it is
    rejected, so a small fix needs only `replace`. To go back, name an earlier version."""

    name = "edit"
    read_only = False
    summary: str
    """The new version's whole design in a few words, not just this step. The user and other conversations see it."""
    code: str = ""
    """New code, in the form that the instructions give."""
    replace: tuple[Substitution, ...] = ()
    """Made in order, before `code`. Each `old` must match one place in the version's code; spacing may differ."""


class RecipeArgument(Frozen):
    name: str
    value: str


class RecipeTool(Tool):
    """Make a new version of the original from one of kopt's recipes, which `lookup` lists. Its tile sizes are tried,
    and the fastest is treated like an `edit`. To change it without retyping it, use `read`, then `replace`."""

    name = "recipe"
    read_only = False
    recipe: str
    """Its name."""
    parameters: tuple[RecipeArgument, ...] = ()
    """C++ in the kernel's own names. Leave out those that `lookup` shows a right value for."""


class SweepTool(VersionTool):
    """Verify and time every combination of values for integer constants of a version, up to 64. The fastest becomes
    your current version. Call it in the same reply as the edit that defines the constants."""

    name = "sweep"
    read_only = False
    constants: str
    """Such as: TILE=32,64,128; STAGES=2,3"""


class SubmitTool(VersionTool):
    """End your round with a version. The built-in tuner polishes it, and the best result faces the whole check and is
    offered to the user if it wins. If the check rejects it, your round goes on."""

    name = "submit"
    read_only = False
    notes: str
    """A few sentences for the user and the other conversations: why it is fast, what failed, and what limits it now."""


class ReadTool(VersionTool):
    """Show a version's code as it stands in the user's files, with all of the project's code that it uses."""

    name = "read"
    against: str = ""
    """Another version. Shows only the differences from it."""


class ProfileTool(VersionTool):
    """Name a verified version's bottleneck, its distance from the hardware's limit, and the lines at fault. `edit`
    already does this for competitive versions."""

    name = "profile"


class TimeTool(VersionTool):
    """Time a verified version and the original at other shapes. This changes neither the test nor what is ranked."""

    name = "time"
    shapes: str
    """Such as: M=512,N=512; M=8192,N=64"""


class AssemblyTool(VersionTool):
    """Show a version's SASS or PTX by source line, after a count of its opcodes. Use it to see whether accesses are
    wide, loops unrolled and arrays in registers. Needs no GPU."""

    name = "assembly"
    ptx: bool = False
    """PTX instead of SASS."""
    start: int = Field(default=0, ge=0)
    """Rows to skip in a long listing."""


class ProbeTool(Tool):
    """Compile a small stand-alone kernel, show its SASS, and time it: to measure an instruction, an access pattern or
    a bandwidth. It is not verified, its output is not shown, and it never reaches the user."""

    name = "probe"
    code: str
    """Includes, a kernel `kopt_probe` with pointer and int parameters, and a host function that takes the same
    parameters and launches it."""
    shapes: str = ""
    """Values for its int parameters, such as: n=1048576; n=16777216"""


class LookupTool(Tool):
    """Search the optimization methods, the recipes, and what earlier runs on similar code learned."""

    name = "lookup"
    words: str = ""
    """Such as: bank conflict. A recipe's name alone also shows its code. Default: all that applies to this code."""


COMMON_TOOLS: tuple[type[Tool], ...] = (EditTool, SweepTool, SubmitTool, ReadTool, ProfileTool, LookupTool)
"""Every target has these."""
TIMING_TOOLS: tuple[type[Tool], ...] = (SweepTool, TimeTool)
"""These need a GPU."""
TOOLS: tuple[type[Tool], ...] = (*COMMON_TOOLS, RecipeTool, TimeTool, AssemblyTool, ProbeTool)


def read_call(call: ToolCall, tools: Iterable[type[Tool]]) -> Tool:
    by_name = {tool.name: tool for tool in tools}
    if call.name not in by_name:
        raise ToolCallError(f"There is no tool `{call.name[:40]}` here. Use: {', '.join(by_name)}.")
    try:
        return by_name[call.name].model_validate_json(call.arguments.strip() or "{}")
    except ValidationError as error:
        faults = (f"{'.'.join(map(str, each['loc']))[:60] or 'JSON'}: {each['msg']}" for each in error.errors()[:4])
        raise ToolCallError(f"The arguments are not valid ({'; '.join(faults)}).") from None


def _flat(schema: dict[str, Any], definitions: dict[str, Any]) -> dict[str, Any]:
    """Only the keywords that every server takes, in a fixed order for the prompt cache."""
    schema = definitions.get(schema.get("$ref", "").rpartition("/")[2], {}) | schema
    flat = {"type": schema["type"]}
    if "description" in schema:
        flat["description"] = " ".join(schema["description"].split())
    if "items" in schema:
        flat["items"] = _flat(schema["items"], definitions)
    if "properties" in schema:
        flat["properties"] = {name: _flat(each, definitions) for name, each in schema["properties"].items()}
    return flat | ({"required": schema["required"]} if "required" in schema else {})
