"""The operators that kopt knows by name, each with a plain kernel and a reference."""

import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import jinja2

from kopt_daemon.core.element import Element
from kopt_daemon.core.errors import InputError
from kopt_daemon.core.task import DEFAULT_DTYPE, Task, dtype_name

_FOLDER = Path(__file__).with_name("operators")
_NEUTRAL = (
    "write|implement|computes?|optimi[sz]ed?|fast|efficient|high.performance|numerically|stable|plain|simple|standard",
    "cuda|gpu|kernel|operator|forward|an?|the|of|in|on|for|with|over|along|each|every|per|(fp|bf|b?float)(16|32|64)",
    "请|编?写|实现|计算|优化|一个|高性能|高效|数值稳定|算子|内核|的|对|沿",
)
"""Words that change no operator's meaning."""


class _StorageType(NamedTuple):
    type: str
    header: str = "cuda_runtime.h"
    load: str = "{}"
    store: str = "{}"


_STORAGE = {
    Element.F16: _StorageType("half", "cuda_fp16.h", "__half2float({})", "__float2half({})"),
    Element.BF16: _StorageType("__nv_bfloat16", "cuda_bf16.h", "__bfloat162float({})", "__float2bfloat16({})"),
    Element.F32: _StorageType("float"),
    Element.F64: _StorageType("double"),
}


@dataclass(frozen=True)
class BuiltInOperator:
    name: str
    meaning: str
    dimensions: list[str]
    inputs: dict[str, str]
    outputs: dict[str, str]
    """Each tensor's axes."""
    shapes: str
    phrases: list[str]

    def unmet(self, task: Task) -> str:
        """The task's words that may ask for something else. Any that kopt does not know may."""
        known = "|".join([re.escape(self.meaning.lower()), *self.phrases, *_NEUTRAL])
        text = f"{task.description} {task.signature}".lower()
        rest = re.sub(rf"(?:(?<![a-z0-9])|(?![a-z0-9]))(?:{known})(?:(?<![a-z0-9])|(?![a-z0-9]))", " ", text)
        return " ".join(re.findall(r"[^\s,.;:，。；：、]+(?:\.\d+)?", rest))

    @property
    def tensors(self) -> dict[str, str]:
        return self.inputs | self.outputs

    @property
    def reference(self) -> str:
        return (_FOLDER / f"{self.name}.py.txt").read_text("utf-8")

    @property
    def extents(self) -> str:
        return "arg " + "; ".join(f"{name}[{axes}]" for name, axes in self.tensors.items())

    def dtypes(self, task: Task) -> dict[str, Element]:
        """Every tensor's type. Names are matched in any case, since a spec writes `X` as often as `x`."""
        given = {name.lower(): element for name, element in task.dtypes.items()}
        for name, element in task.dtypes.items():
            if name != DEFAULT_DTYPE and name.lower() not in map(str.lower, self.tensors):
                raise InputError(f"dtypes.{name} names no tensor of {self.name}. Use {', '.join(self.tensors)}.")
            if element not in _STORAGE:
                choices = ", ".join(map(dtype_name, _STORAGE))
                raise InputError(f"The dtype `{name}` is {dtype_name(element)}, but {self.name} takes {choices}.")
        default = given.get(DEFAULT_DTYPE, next(iter(given.values()), Element.F16))
        return {name: given.get(name.lower(), default) for name in self.tensors}

    def parameters(self, dtypes: Mapping[str, Element]) -> str:
        pointers = [f"{'const ' * (n in self.inputs)}{_STORAGE[dtypes[n]].type}* {n}" for n in self.tensors]
        return ", ".join([*pointers, *(f"int {name}" for name in self.dimensions)])

    def kernel(self, dtypes: Mapping[str, Element]) -> str:
        storage = {name: _STORAGE[element] for name, element in dtypes.items()}
        wide = Element.F64 in dtypes.values()
        template: jinja2.Template = jinja2.Template(
            (_FOLDER / f"{self.name}.cu.j2").read_text("utf-8"), trim_blocks=True, keep_trailing_newline=True
        )
        return template.render(
            meaning=self.meaning,
            headers=sorted({each.header for each in storage.values()}),
            parameters=self.parameters(dtypes),
            real="double" if wide else "float",
            f="" if wide else "f",
            load=lambda tensor, value: storage[tensor].load.format(value),
            store=lambda tensor, value: storage[tensor].store.format(value),
        )


def built_in_operators() -> dict[str, BuiltInOperator]:
    table = tomllib.loads((_FOLDER / "operators.toml").read_text("utf-8"))
    return {name: BuiltInOperator(name=name, **fields) for name, fields in table.items()}
