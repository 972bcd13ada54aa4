"""A function's arguments as `--inputs` describes them: `f16[M,K], f16[K,N], K`."""

import re
from collections.abc import Mapping

from kopt_daemon.model.errors import InputError

INPUT_FUNCTIONS = ("get_inputs", "generate_input", "make_inputs")
_TYPES = {
    "f16": "float16",
    "fp16": "float16",
    "bf16": "bfloat16",
    "f32": "float32",
    "fp32": "float32",
    "f64": "float64",
    "fp64": "float64",
    "i8": "int8",
    "u8": "uint8",
    "i32": "int32",
    "i64": "int64",
    "bool": "bool",
}
_ARGUMENT = re.compile(r"\s*(\w+)\s*(?:\[([^\]]*)\]\s*)?(?:,|$)", re.ASCII)


def parse_inputs(text: str, shape: Mapping[str, int]) -> list[tuple[str | None, tuple[int, ...]]]:
    """Each argument's torch type and sizes. A plain integer has no type, and its value as its one size."""

    def size(word: str) -> int:
        if word.isascii() and word.isdecimal() and len(word) < 19:
            return int(word)
        if word not in shape:
            raise InputError(f"--inputs uses `{word[:40]}`, which no shape gives. Add --shapes {word[:40]}=1024.")
        return shape[word]

    arguments: list[tuple[str | None, tuple[int, ...]]] = []
    position = 0
    while position < len(text) or not arguments:
        found = _ARGUMENT.match(text, position)
        if not found or (found[2] is not None and found[1] not in _TYPES):
            raise InputError(
                f"--inputs is not understood at `{text[position:][:40]}`. Write it as `f16[M,K], f16[K,N], K`, "
                f"with the types {', '.join(_TYPES)}."
            )
        if found[2] is None:
            arguments.append((None, (size(found[1]),)))
        else:
            arguments.append((_TYPES[found[1]], tuple(map(size, found[2].replace(",", " ").split()))))
        position = found.end()
    return arguments
