"""What a kernel's statements read, write and depend on: the questions behind the transformations' preconditions."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache

from tree_sitter import Node

from kopt_daemon.core.base import closure
from kopt_daemon.core.lexicon import only_code
from kopt_daemon.search.tuner.body import COOPERATION, LOOPS, KernelBody, ancestors, children, mentions
from kopt_daemon.source.text.syntax import descendants, parse_code

WRITES = ("assignment_expression", "update_expression")
ACCESSES = ("subscript_expression", "pointer_expression")

_NAME = re.compile(r"(?<![\w.])(?:(?:threadIdx|blockIdx|blockDim|gridDim)\.[xyz]|[A-Za-z_]\w*)")
_POSITION = re.compile(r"\b(threadIdx|blockIdx|blockDim|gridDim|this_thread_block|this_grid)\b|%n?(tid|ctaid|laneid)")
_SIDE_EFFECT = re.compile(
    r"\b(atomic\w+|printf|curand\w*|mem(cpy|set)|malloc|free|surf\w+write|__st(cg|cs|wb|wt)|clock(64)?|asm|volatile"
    r"|__threadfence\w*|(__)?sincos\w*|modff?|frexpf?|goto|static(?!\s+(const|inline|__)))\b"
)
_BY_REFERENCE = re.compile(r"[(,](?!\s*const\b)[\w:<> ]+(?<!const)(?<!const )&\s*\w+\s*(?=[,)][^;]*\{)")


def names_in(text: str) -> set[str]:
    return set(_NAME.findall(only_code(text)))


def target_of(write: Node) -> Node:
    return write.child_by_field_name("left") or write.child_by_field_name("argument") or write


def root_name(body: KernelBody, node: Node) -> str:
    """The variable that an expression such as `a[i].x` or `*p` starts from."""
    return body.of(next(descendants(node, "identifier"), None))


def is_memory(body: KernelBody, target: Node) -> bool:
    """A call such as `A(i, j)` is a macro or an accessor for an element."""
    return target.type == "call_expression" or any(sign in body.of(target) for sign in ("[", "*", "->"))


def declared_in(body: KernelBody, nodes: Iterable[Node]) -> set[str]:
    declarations = (each for node in nodes for each in descendants(node, "declaration"))
    return {root_name(body, each) for node in declarations for each in node.children_by_field_name("declarator")}


def local_arrays(body: KernelBody) -> set[str]:
    return {root_name(body, each) for each in body.find("array_declarator")}


def carried_variables(body: KernelBody, nodes: Iterable[Node]) -> set[str]:
    """The thread's own variables, parameters included, that the nodes change but do not declare."""
    nodes, arrays = list(nodes), local_arrays(body)
    targets = [target_of(each) for node in nodes for each in descendants(node, *WRITES)]
    changed = {
        root_name(body, each) for each in targets if not is_memory(body, each) or root_name(body, each) in arrays
    }
    addresses = (each for node in nodes for each in descendants(node, "pointer_expression"))
    changed |= {body.field(each, "argument") for each in addresses if re.fullmatch(r"&\s*\w+", body.of(each))}
    return changed - declared_in(body, nodes)


def stores_in(body: KernelBody, node: Node) -> list[Node]:
    """The targets of the writes that other threads could see."""
    own = {
        root_name(body, each)
        for declaration in body.find("declaration")
        if "__shared__" not in body.of(declaration)
        for each in descendants(declaration, "array_declarator")
    }
    targets = (target_of(each) for each in descendants(node, *WRITES))
    return [each for each in targets if is_memory(body, each) and root_name(body, each) not in own]


def varying_in(body: KernelBody, loop: Node) -> set[str]:
    """The thread's variables that may differ from one turn of the loop to the next."""
    return declared_in(body, [loop]) | carried_variables(body, [loop])


@lru_cache(maxsize=8)
def _flows(body: KernelBody) -> dict[str, set[str]]:
    """For each name, the variables that are given a value with that name in it."""
    flows = [(root_name(body, each), names_in(body.field(each, "value"))) for each in body.find("init_declarator")]
    for write in body.find("assignment_expression"):
        if not is_memory(body, target := target_of(write)):
            flows.append((root_name(body, target), names_in(body.field(write, "right"))))
    onward = defaultdict(set)
    for name, sources in flows:
        for source in sources:
            onward[source].add(name)
    return onward


def dependents(body: KernelBody, seeds: Iterable[str]) -> set[str]:
    """The seeds, which may be built-ins such as `blockIdx.x`, and each variable whose value is computed from one."""
    return closure(seeds, lambda name: _flows(body).get(name, ()))


@lru_cache(maxsize=8)
def thread_dependents(body: KernelBody) -> frozenset[str]:
    return frozenset(dependents(body, (f"{index}.{axis}" for index in ("threadIdx", "blockIdx") for axis in "xyz")))


def is_pure(node: Node) -> bool:
    """Whether an expression may be evaluated twice, or in another order."""
    return not any(descendants(node, "call_expression", *WRITES))


def reads_position(helpers: str) -> bool:
    """Whether the kernel's functions or macros know which thread runs them. Nothing can renumber it there."""
    return bool(_POSITION.search(helpers) or COOPERATION.search(helpers))


def takes_references(helpers: str, text: str | None = None) -> bool:
    """Whether one of the kernel's functions or macros could assign to what it is given, or one that `text` calls."""
    if text is not None:
        called = "|".join(re.findall(r"\b(?!if|for|while)(\w+)\s*(?:<[^;()]*>\s*)?\(", text)) or "$^"
        heads = re.findall(rf"[\w>*&]\s+(?:{called})\s*\([^;{{]*\{{|#\s*define\s+(?:{called})\((?:\\\n|.)*", helpers)
        helpers = "\n".join(heads) + "\n" + "\n".join(re.findall(r"\boperator\b[^;{]*\{", helpers))
    macros = re.findall(r"#\s*define\s+\w+\((?:\\\n|.)*", helpers)
    return bool(_BY_REFERENCE.search(helpers) or any(re.search(r"[^=!<>]=(?!=)|\+\+|--", each) for each in macros))


def has_side_effects(text: str, helpers: str) -> bool:
    """Whether the text, or a function that it may call, does more than its own assignments show."""
    if _SIDE_EFFECT.search(only_code(text)):
        return True
    called = set(re.findall(r"(\w+)\s*(?:<[^;()]*>\s*)?\(", text)) - {"if", "for", "while", "sizeof", "return"}
    if not any(re.search(rf"(?:[\w>*&]\s+|[*&]){name}\s*\([^;]*\{{|define\s+{name}\b", helpers) for name in called):
        return False
    targets = (target_of(each) for each in descendants(parse_code(helpers), *WRITES))
    stores = any(re.search(r"[\[*]|->", helpers[each.start_byte : each.end_byte]) for each in targets)
    return stores or takes_references(helpers) or bool(_SIDE_EFFECT.search(helpers))


def is_thread_local(body: KernelBody) -> bool:
    """Whether threads do not cooperate, and each one's effects and position all show in the kernel's text."""
    return not (
        COOPERATION.search(body.text) or has_side_effects(body.text, body.helpers) or reads_position(body.helpers)
    )


def only_declare(body: KernelBody, statements: Iterable[Node]) -> bool:
    """Whether the statements write no memory, so that it does not matter how many threads run them."""
    statements = list(statements)
    targets = (target_of(each) for node in statements for each in descendants(node, *WRITES))
    stores = any(is_memory(body, each) and root_name(body, each) not in local_arrays(body) for each in targets)
    return not stores and not has_side_effects("\n".join(map(body.of, statements)), body.helpers)


def is_guarded(body: KernelBody, axis: str) -> bool:
    """Whether each access that depends on the block's index stands behind a test of it, as surplus threads need."""
    position = dependents(body, [f"blockIdx.{axis}"])
    clamped = {
        root_name(body, each) for each in body.find("init_declarator") if body.field(each, "value").startswith("min(")
    }

    def tests(condition: Node | None) -> bool:
        return bool(names_in(re.sub(r"\w+\s*\[[^\]]*\]", "", body.of(condition))) & position)

    def needs_test(node: Node) -> bool:
        if body.field(node, "function").startswith("atomic"):
            # A sum of guarded loads gains nothing from a surplus thread, but a count would.
            arguments = [names_in(body.of(each)) for each in children(children(node)[-1])]
            return not any(arguments[1:]) or bool(arguments[0] & position)
        is_address = any(
            each and each.type == "pointer_expression" and body.of(each)[0] == "&" for each in (node, node.parent)
        )
        return not is_address and bool(names_in(body.of(node)) & position - clamped)

    calls = [each for each in body.find("call_expression") if has_side_effects(body.of(each), body.helpers)]
    if any(needs_test(node) and not any(map(tests, _conditions(node))) for node in (*body.find(*ACCESSES), *calls)):
        return False
    return bool(body.statements)


def _conditions(node: Node) -> Iterator[Node | None]:
    """The tests that control passes on its way to the node."""
    inner = node
    for outer in ancestors(node):
        if outer.type in ("if_statement", "conditional_expression", *LOOPS):
            condition = outer.child_by_field_name("condition")
            yield None if condition == inner else condition
        elif (
            outer.type == "binary_expression" and outer.children[1].type in ("&&", "||") and outer.children[0] != inner
        ):
            yield outer.children[0]
        elif outer.type == "compound_statement":
            earlier = (each for each in children(outer) if each.end_byte <= inner.start_byte)
            exits = ("return_statement", "continue_statement", "break_statement")
            leaving = (each for each in earlier if each.type == "if_statement" and any(descendants(each, *exits)))
            yield from (each.child_by_field_name("condition") for each in leaving)
        inner = outer


def only_store(body: KernelBody) -> tuple[Node, Node, str] | None:
    """The target, the value and the element type of a kernel's one effect, if it has just one and no loop.
    Such a kernel can be split in two: computing the value, and storing it."""
    effects = body.find("expression_statement")
    assignments = body.find("assignment_expression", "update_expression")
    if len(effects) != 1 or len(assignments) != 1 or body.find(*LOOPS) or not is_thread_local(body):
        return None
    target, result = (assignments[0].child_by_field_name(side) for side in ("left", "right"))
    if target is None or result is None or target.type != "subscript_expression":
        return None
    kind = body.pointee(body.field(target, "argument"))
    return (target, result, kind) if kind and body.field(assignments[0], "operator") == "=" else None


def without_unused(work: str, holding: str = "") -> str:
    """Each phase needs only some of the declarations; the rest would draw compiler warnings."""
    for declaration in reversed(list(re.finditer(r"(?m)^[ \t]*[\w:<>*& ]+[ *&](\w+) = [^;]*;[^\n]*\n", work))):
        unused = holding in declaration[0] and mentions(work, declaration[1]) == 1
        if unused and not re.search(r",\s*\w+\s*=[^=]", declaration[0]):
            work = work[: declaration.start()] + work[declaration.end() :]
    return work
