"""Writes the function through which the recorder calls the host code that a candidate puts in place of a launch."""

import itertools
import re
from collections.abc import Collection, Sequence

from kopt_daemon.core.build import compiled_path
from kopt_daemon.core.source import Source
from kopt_daemon.source.host.names import Names
from kopt_daemon.source.host.values import SYMBOL, HostVariable
from kopt_daemon.source.preprocessing.macros import expand
from kopt_daemon.source.text.brackets import strip_casts
from kopt_daemon.source.text.lines import apply_replacements
from kopt_daemon.source.text.tokens import identifiers, is_identifier, joined, line_of, located_tokens, tokens

CALLS = (
    *("cudaMallocAsync", "cudaFreeAsync", "cudaMemsetAsync", "cudaMemset", "cudaMemcpyAsync", "cudaLaunchKernel"),
    *("cudaLaunchKernelEx", "cudaLaunchCooperativeKernel", "cudaFuncSetAttribute", "cudaFuncGetAttributes"),
    *("cudaOccupancyMaxActiveBlocksPerMultiprocessor", "cudaOccupancyMaxPotentialBlockSize", "cudaGetDevice"),
    *("cudaDeviceGetAttribute", "cudaGetLastError", "cudaPeekAtLastError"),
)
"""What such code may call of the runtime. A call that fails ends the recording."""
RETURN_ON_ERROR = re.compile(r"(!=\s*(?:cudaSuccess|CUDA_SUCCESS)\s*\)\s*\{?\s*)return\b[^;\n]*;")
"""A case that reaches such a `return` is rejected."""
ENTRY = 'extern "C" __attribute__((flatten, visibility("default"))) void kopt_call'
_POSTFIX = re.compile(r"[A-Za-z_]\w*(?: (?:(?:\.|->|::) \w+|\[\]|\(\)|<>(?= [(:])))*")


def recording_entry(
    names: Names,
    given: Collection[HostVariable],
    region: tuple[Source, int, int],
    passed: Sequence[tuple[str, str, int]],
    stream: str,
    is_foreign: bool,
) -> tuple[list[HostVariable], str]:
    """Those of the `given` variables that the entry takes, and its text. Its words are the arguments', then theirs.

    `names` hold at the region's start. `passed` has the text, type and words of each of the original's arguments.
    """
    source, start, end = region
    code = RETURN_ON_ERROR.sub(r'\1kopt_fail("it returns an error");', source.text[start:end])
    values = {stream: "kopt_stream"} if stream else {}
    counter = itertools.count()
    lines = []
    for index, (text, type, count) in enumerate(passed):
        words = ", ".join(f"kopt_words[{next(counter)}]" for _ in range(count))
        lines.append(f"const auto kopt_argument{index} = kopt::from_words<{type}>({words});")
        values.setdefault(strip_casts(text)[0], f"kopt_argument{index}")
    macros = names.unit.main.macros_at(start)
    named = {
        text: value for text, value in values.items() if is_identifier(text) and names.lookup(text) and not macros(text)
    }
    code = _substituted(code, {text: value for text, value in values.items() if text not in named})
    code = joined(expand(tokens(code), macros)) if is_foreign else code
    used = sorted({*identifiers(code), *expand(tokens(code), macros)})
    lines += [f"typedef {names.types[name]} {name};" for name in used if name in names.types]
    lines += [f"const auto {name} = {_typed(named[name], names.lookup(name))};" for name in used if name in named]
    inputs, definitions = _host_variables(names, given, [name for name in used if name not in named], is_foreign)
    lines += [f"const long long kopt_input{index} = kopt_words[{next(counter)}];" for index in range(len(inputs))]
    scope = (*names.scope, "kopt_host")
    return inputs, "\n".join(
        (
            *(f"namespace {name} {{" for name in scope),
            f"{ENTRY}(const long long* kopt_words, cudaStream_t kopt_stream) {{",
            *lines,
            *definitions,
            "[&]() -> void {",
            f'#line {line_of(source.text, start)} "{_quoted(source.path)}"',
            code,
            '#line 1 "kopt"',
            "}();",
            "}" * (len(scope) + 1),
        )
    )


def _quoted(path: str) -> str:
    return compiled_path(path).replace("\\", "\\\\")


def _typed(value: str, variable: HostVariable | None) -> str:
    """As the host declares it: a kernel may take a `const float*` for its `float*`."""
    return value if variable is None or "auto" in variable.type else f"(({variable.type.rstrip('& ')}){value})"


def _substituted(code: str, values: dict[str, str]) -> str:
    """An argument such as `x.data_ptr<float>()` counts anywhere, and one such as `x + 1` only where it stands alone."""
    words, replacements, position = located_tokens(code), [], 0
    wanted = sorted(((tokens(text), value) for text, value in values.items()), key=lambda each: -len(each[0]))
    wanted = [(each, value) for each, value in wanted if any(map(is_identifier, each)) and each != ["nullptr"]]
    while position < len(words):
        for argument, value in wanted:
            end = position + len(argument)
            before, after = words[position - 1][0] if position else ";", words[end][0] if end < len(words) else ";"
            stands = before not in (".", "->", "::") if _is_postfix(argument) else before in "(,=" and after in "),;"
            if stands and [each[0] for each in words[position:end]] == argument:
                lines = "\n" * code.count("\n", words[position].start(), words[end - 1].end())
                replacements.append((words[position].start(), words[end - 1].end(), value + lines))
                position = end - 1
                break
        position += 1
    return apply_replacements(code, replacements)


def _is_postfix(words: list[str]) -> bool:
    text, before = " ".join(words), ""
    while text != before:
        before, text = text, re.sub(r"([(\[<]) [^()\[\]<>]*(?:(?:\(\)|\[\]|<>)[^()\[\]<>]*)*([)\]>])", r"\1\2", text)
    return _POSTFIX.fullmatch(text) is not None


def _host_variables(
    names: Names, given: Collection[HostVariable], used: Sequence[str], is_foreign: bool
) -> tuple[list[HostVariable], list[str]]:
    """One that kopt has no value for is declared all the same, so that it cannot stand for a global of its name."""
    values, found = names.values, {name: variable for name in used if (variable := names.lookup(name))}

    def is_in_slice(variable: HostVariable) -> bool:
        is_constant = not variable.is_typical and set(given).isdisjoint(values.reach([variable.symbol], given))
        return variable.role == "global" and variable.value is not None and is_constant and not is_foreign

    found = {name: variable for name, variable in found.items() if not is_in_slice(variable)}
    known = {
        name: each for name, each in found.items() if "*" not in each.type and not values.free([each.symbol], given)
    }
    known = {
        name: each
        for name, each in known.items()
        if not any(one.is_typical and one not in given for one in values.reach([each.symbol], given))
    }
    variables = values.reach((each.symbol for each in known.values()), given)
    inputs = [each for each in variables if each in given]
    lines = [
        f"const {each.type} {each.symbol} = {f'kopt_input{inputs.index(each)}' if each in inputs else each.value};"
        for each in variables
    ]
    lines += [f"const auto {name} = {each.symbol};" for name, each in known.items()]
    lines += [f"extern kopt::Unknown {name};" for name in found if name not in known]
    numbered = {each.symbol: f"kopt_value{index}" for index, each in enumerate(variables)}
    return inputs, [SYMBOL.sub(lambda symbol: numbered[symbol[0]], line) for line in lines]
