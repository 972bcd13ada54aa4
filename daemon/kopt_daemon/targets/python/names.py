"""What a Python file defines and imports, read without running it."""

import ast
import importlib.util
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from kopt_daemon.core.errors import InputError
from kopt_daemon.core.source import Source
from kopt_daemon.source.embedded.evaluation import parse
from kopt_daemon.source.text.files import read_source

ASKS_FOR_CUDA = re.compile(r"""is_available|\.type\s*(?:[=!]=|(?:not )?in)\s*[(\[{]?['"]cuda""")
_MAX_MODULES = 200
_MAX_LITERAL = 1 << 18
"""A larger one, taken for a count, could use up the memory."""
_COMPARING = re.compile(r"(?:^|\.)(?:eq|ne|[lg][te]|isin)$")
_SENTINEL = re.compile("ignore|pad.*_i", re.IGNORECASE)
_BINDING = (ast.stmt, ast.excepthandler, ast.withitem, ast.match_case, ast.Tuple, ast.List, ast.Starred)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def top_level_names(tree: ast.AST) -> set[str]:
    """With `*` where a star import may bring any other."""
    names: set[str] = set()
    for node in ast.iter_child_nodes(tree):
        if isinstance(node, _DEFINITIONS):
            names.add(node.name)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, _BINDING):
            names |= top_level_names(node)
    return names


def assigned_names(tree: ast.Module) -> list[str]:
    """The variables that `--shapes` can replace, in order."""
    statements = (each for each in tree.body if isinstance(each, (ast.Assign, ast.AnnAssign)))
    nodes = (node for statement in statements for node in ast.walk(statement) if isinstance(node, ast.Name))
    return list(dict.fromkeys(node.id for node in nodes if isinstance(node.ctx, ast.Store)))


def parameters(tree: ast.Module, function: str) -> tuple[list[str], list[str]]:
    """A function's required parameters, and all of them, with `**` if it takes any keyword."""
    found = [each.args for each in tree.body if isinstance(each, ast.FunctionDef) and each.name == function]
    found += [
        each.value.args
        for each in tree.body
        if isinstance(each, (ast.Assign, ast.AnnAssign))
        and isinstance(each.value, ast.Lambda)
        and function in top_level_names(each)
    ]
    if not found:
        return [], ["**"]
    declared = found[-1]
    positional = [each.arg for each in (*declared.posonlyargs, *declared.args)]
    keywords = {each.arg: default for each, default in zip(declared.kwonlyargs, declared.kw_defaults, strict=True)}
    required = positional[: len(positional) - len(declared.defaults)]
    required += [name for name, default in keywords.items() if default is None]
    return required, [*positional, *keywords, *["**"] * bool(declared.kwarg)]


def declared_kernel(tree: ast.Module) -> str | None:
    """The first kernel or extension that the file defines, if every launch of one could be counted."""
    attributes = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    words = {node.attr for node in attributes if not (isinstance(node.value, ast.Name) and node.value.id == "re")}
    if words & {"compile", "warmup", "CDLL", "ops", "triton_op"}:
        return None
    imported = {
        alias.asname or alias.name: f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
        for node in ast.walk(tree)
        if isinstance(node, (ast.Import, ast.ImportFrom))
        for alias in node.names
    }

    def spelled_out(node: ast.expr) -> str:
        return re.sub(r"^\w+", lambda first: imported.get(first[0], first[0]), ast.unparse(node))

    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and spelled_out(node.func).rpartition(".")[2] == "load_inline":
            return f"the extension of line {node.lineno}"
        decorators = map(spelled_out, node.decorator_list) if isinstance(node, ast.FunctionDef) else ()
        if any(each.startswith(("triton.jit", "tilelang.jit")) for each in decorators):
            return f"the kernel `{getattr(node, 'name', '')}`"
    return None


def local_modules(source: Source) -> dict[str, Source]:
    """The modules and packages beside a file that it imports, and those that they import."""
    folder, unread = Path(source.path).parent, [source]
    found: dict[str, Source] = {}
    while unread and len(found) < _MAX_MODULES:
        for name in sorted(set(_imports(unread.pop())) - found.keys()):
            is_package = _is_package(folder / name)
            for file in sorted((folder / name).rglob("*.py"))[:_MAX_MODULES] if is_package else [folder / f"{name}.py"]:
                module = ".".join(file.relative_to(folder).with_suffix("").parts).removesuffix(".__init__")
                if module not in found and file.is_file() and str(file) != source.path:
                    unread.append(found.setdefault(module, read_source(file)))
    # A folder with no __init__.py is a package too.
    parents = {parent for name in found for parent in Path(*name.split(".")).parents[:-1]}
    return {
        ".".join(each.parts): Source(path=str(folder / each / "__init__.py"), text="") for each in sorted(parents)
    } | found


def _is_package(folder: Path) -> bool:
    """As in Python, a bare folder gives way to any module of its name."""
    if (folder / "__init__.py").is_file():
        return True
    if not folder.is_dir() or folder.with_suffix(".py").is_file() or folder.name in sys.modules:
        return False
    installed = importlib.util.find_spec(folder.name)
    return installed is None or str(folder) in (installed.submodule_search_locations or ())


def _imports(source: Source) -> Iterator[str]:
    try:
        tree = parse(source)
    except InputError:
        return
    for node in ast.walk(tree):
        names = [each.name for each in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names = [node.module]
        # A candidate is often saved as triton.py, or beside one.
        yield from {name.partition(".")[0] for name in names} - {"torch", "triton", "tilelang", "numpy"}


def compared_integers(sources: Iterable[Source]) -> list[int]:
    """Those in comparisons, directly or by a name, and in the likes of `ignore_index`. Tests of equality come first."""
    nodes: list[ast.AST] = []
    for source in sources:
        with suppress(InputError):
            nodes += ast.walk(parse(source))
    bound: dict[str, list[ast.expr]] = {}
    for name, value in (pair for node in nodes for pair in _named_values(node)):
        bound.setdefault(name, []).append(value)
    equal = [value for name, values in bound.items() if _SENTINEL.search(name) for value in values]
    ordered: list[ast.expr] = []
    for node in nodes:
        if isinstance(node, ast.Compare):
            is_equality = isinstance(node.ops[0], (ast.Eq, ast.NotEq))
            (equal if is_equality else ordered).extend([node.left, *node.comparators])
        elif isinstance(node, ast.Call) and _COMPARING.search(ast.unparse(node.func)):
            equal += node.args
    found = []
    for operand in (*equal, *ordered):
        for value in bound.get(operand.id, ()) if isinstance(operand, ast.Name) else [operand]:
            if re.fullmatch(r"-?\d{1,9}", text := ast.unparse(value)) and abs(int(text)) <= _MAX_LITERAL:
                found.append(int(text))
    return [*dict.fromkeys(found)]


def _named_values(node: ast.AST) -> Iterator[tuple[str, ast.expr]]:
    """Of an assignment, a keyword argument, or parameters with defaults."""
    if isinstance(node, (ast.Assign, ast.AnnAssign)) and node.value:
        yield ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target), node.value
    elif isinstance(node, ast.keyword) and node.arg:
        yield node.arg, node.value
    elif isinstance(node, ast.arguments):
        pairs = zip([*node.args, *node.kwonlyargs][::-1], [*node.defaults, *node.kw_defaults][::-1], strict=False)
        yield from ((parameter.arg, default) for parameter, default in pairs if default)
