"""Transformations of the launch: the block's shape, the size of a grid-stride loop's grid, and which axis is which."""

import math
import re
from dataclasses import replace

from tree_sitter import Node

from kopt_daemon.core.hardware import MAX_BLOCK_THREADS
from kopt_daemon.search.tuner.body import (
    BUILTIN,
    COOPERATION,
    LOOPS,
    KernelBody,
    ancestors,
    children,
    mentions,
    summands,
)
from kopt_daemon.search.tuner.draft import KernelDraft
from kopt_daemon.search.tuner.effects import (
    WRITES,
    declared_in,
    dependents,
    is_memory,
    names_in,
    reads_position,
    root_name,
    target_of,
)
from kopt_daemon.search.tuner.layout import GridLayout
from kopt_daemon.source.edits.launch_names import AXES
from kopt_daemon.source.text.syntax import descendants, parse_code

_BLOCKS_1D = ("256", "128", "512", "64", "32", "1024")
_BLOCKS_2D = ("32x8", "32x4", "16x16", "8x32", "64x4", "32x16", "16x8", "8x16", "128x2", "16x32", "4x64", "2x64")
BLOCKS = (*_BLOCKS_1D, *_BLOCKS_2D, "32x8x1", "32x4x2")
_MOST_ALONG_Z = 64
_BY_WARP = re.compile(
    r"__(shfl|ballot|any|all|match|reduce|syncwarp|activemask)|\b(wmma|volatile|asm|cg|cub|cooperative_groups)\b"
)


def owns_block(draft: KernelDraft) -> bool:
    """Whether the block's size is this code's to change, and not a caller's."""
    return draft.layout is not None and not draft.layout.is_given


def with_block_dim(draft: KernelDraft) -> KernelDraft:
    """Where the kernel names its block's size only to place its threads, `blockDim` takes the constant's place."""
    kernel, layout = draft.kernel, draft.layout
    for index, axis in enumerate(layout.axes if layout else ()):
        name, of_grid = axis.threads_name, rf"(?:blockIdx|gridDim)\.{AXES[index]}"
        if name is None and not axis.extent and axis.follows is None:
            name = axis.stated
        if (
            layout is None
            or name is None
            or not re.fullmatch(r"\w+", name)
            or not 1 < axis.threads == draft.types.value(name)
        ):
            continue
        size = f"blockDim.{AXES[index]}"
        placed = re.sub(rf"({of_grid} \* ){name}\b|\b{name}( \* {of_grid})", rf"\1{size}\2", kernel)
        if placed != kernel and not mentions(placed + re.sub(rf"\b{name}\b", "", draft.helpers, count=1), name):
            kernel = placed
            layout = layout.with_axis(index, replace(axis, follows=index, threads_name=None, tile_name=None))
    return replace(draft, kernel=kernel, layout=layout) if kernel != draft.kernel else draft


def resize_block(draft: KernelDraft, value: str) -> KernelDraft | None:
    draft = with_block_dim(draft)
    assert draft.layout
    old = draft.layout.block
    sizes = [int(size) for size in value.split("x")]
    block = (*sizes, *old[len(sizes) :])
    if block == old or math.prod(block) > MAX_BLOCK_THREADS or (len(sizes) > 1) != (old[1] > 1):
        return None
    if len(sizes) > 2 and old[2] == 1:
        return None
    code = draft.kernel + draft.helpers
    # Static shared arrays are sized for today's block.
    if re.search(r"(?<!extern )__shared__", code) and any(map(int.__gt__, block, old)):
        return None
    changed = [index for index, size in enumerate(block) if size != old[index]]
    if (len(sizes) > 1 and _BY_WARP.search(code)) or not all(fits_any_block(draft, index) for index in changed):
        return None
    layout = draft.layout.with_block(block)
    if layout is None or (_freezes_total(draft.layout, layout) and not fits_any_grid(draft)):
        return None
    bounded, count = re.subn(
        rf"(__launch_bounds__\s*\(\s*){draft.layout.threads}(?=\s*[,)])", rf"\g<1>{layout.threads}", draft.kernel
    )
    if "__launch_bounds__" in code and not count and layout.threads > draft.layout.threads:
        return None
    return replace(draft, kernel=bounded, layout=layout)


def _freezes_total(old: GridLayout, new: GridLayout) -> bool:
    """With `<<<kBlocks, kThreads>>>`, the number of threads follows a constant that a literal block would drop."""
    counted = (axis.follows for axis in old.axes if not axis.extent and axis.follows is not None)
    sizes = (
        (old.axes[index].stated or "", new.axes[index]) for index in counted if old.block[index] != new.block[index]
    )
    return any(not before.isdecimal() and not after.private for before, after in sizes)


def can_scale_grid(draft: KernelDraft) -> bool:
    return draft.layout is not None and not draft.layout.axes[0].extent and fits_any_grid(draft)


def scale_grid(draft: KernelDraft, value: str) -> KernelDraft | None:
    assert draft.layout
    axis = draft.layout.axes[0]
    blocks = int(axis.blocks * float(value))
    return replace(draft, layout=draft.layout.with_axis(0, replace(axis, blocks=blocks))) if blocks else None


def can_shrink_grid(draft: KernelDraft) -> bool:
    return draft.layout is not None and bool(draft.layout.axes[0].extent) and fits_any_grid(draft)


def shrink_grid(draft: KernelDraft, value: str) -> KernelDraft:
    """A grid that covers its items gives a grid-stride loop one turn. With fewer blocks, each thread takes several."""
    assert draft.layout
    axis = draft.layout.axes[0]
    # With a block for each item, the grid never followed the block's size.
    axis = replace(axis, follows=None) if axis.tile < axis.threads else axis
    return replace(draft, layout=draft.layout.with_axis(0, replace(axis, tile=axis.tile * int(value), tile_name=None)))


def can_swap_axes(draft: KernelDraft) -> bool:
    """Other threads will share a warp, and only the kernel's own text is renamed."""
    whole = re.search(r"\b(threadIdx|blockIdx|blockDim|gridDim)\b(?!\.[xyz]\b)", draft.kernel)
    is_plane = draft.layout is not None and min(draft.layout.block[:2]) > 1
    return (
        is_plane and owns_block(draft) and not (whole or _BY_WARP.search(draft.kernel) or reads_position(draft.helpers))
    )


def swap_axes(draft: KernelDraft, value: str) -> KernelDraft | None:
    """Exchanges the roles of x and of y or z, so that the threads of a warp walk along another dimension.

    `fit_grid` turns the grid back at the end, since its x is the only long axis.
    """
    assert draft.layout
    layout, index = draft.layout, AXES.index(value)
    if layout.block[index] == 1 or (value == "z" and layout.block[0] > _MOST_ALONG_Z):
        return None
    other = {0: index, index: 0, 3 - index: 3 - index}
    axes = [layout.axes[other[each]] for each in range(len(AXES))]
    axes = [axis if axis.follows is None else replace(axis, follows=other[axis.follows]) for axis in axes]
    kernel = BUILTIN.sub(lambda match: f"{match[1]}.{AXES[other[AXES.index(match[2])]]}", draft.kernel)
    return replace(draft, kernel=kernel, layout=replace(layout, axes=tuple(axes)))


_COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
_WITHIN_A_WARP = re.compile(r"\s*(%\s*(32|warpSize|WARP_?SIZE|kWarpSize)|&\s*(31|0x1[fF]))\b")


def fits_any_block(draft: KernelDraft, index: int) -> bool:
    """Along one axis: its threads are numbered across the grid, or share their block's work by `blockDim`."""
    assert draft.layout
    name, bodies = AXES[index], [draft.body, *_functions(draft.helpers)]
    if not draft.body.statements or any(_counts_on_threads(body, name) for body in bodies):
        return False
    across = [AXES[number] for number, axis in enumerate(draft.layout.axes) if axis.follows == index]
    if not across:
        return any(_striding_loops(body, f"threadIdx.{name}", f"blockDim.{name}") for body in bodies)
    if not all(_only_places_threads(draft.body, each) for each in across):
        return False
    cooperates = COOPERATION.search(draft.kernel + draft.helpers)
    return bool(cooperates) or _only_in_position(draft.body, name, across[0])


def fits_any_grid(draft: KernelDraft) -> bool:
    """Along x: a loop strides over the whole grid, and no result belongs to one block or thread."""
    body = draft.body
    if not (loops := _striding_loops(body, "blockIdx.x", "gridDim.x")):
        return False
    position = dependents(body, ["blockIdx.x"])
    for target in map(target_of, body.find(*WRITES)):
        in_loop = any(each in loops for each in ancestors(target))
        if is_memory(body, target) and not in_loop and names_in(body.of(target)) & position:
            return False
    return not any(_reads_own_state(body, loop, position) for loop in loops)


def _reads_own_state(body: KernelBody, loop: Node, position: set[str]) -> bool:
    """Whether a turn depends on which thread takes it, as it does on a generator that the thread's index seeds."""
    inside = loop.child_by_field_name("body") or loop
    updates = (each for each in descendants(loop, "assignment_expression") if body.field(each, "operator") == "+=")
    own = {root_name(body, target_of(each)) for each in updates} | declared_in(body, [loop])
    seeded = {root_name(body, each) for each in body.declarators if names_in(body.field(each, "value")) & position}
    return bool(names_in(body.of(inside)) & seeded - own)


def _functions(helpers: str) -> list[KernelBody]:
    found = descendants(parse_code(helpers), "function_definition")
    return [KernelBody(helpers[each.start_byte : each.end_byte]) for each in found]


def _step(body: KernelBody, loop: Node) -> str:
    """What moves a loop on: a `for`'s update, or the additions in a `while`'s body."""
    if loop.type == "for_statement":
        update = loop.child_by_field_name("update")
        counters = {root_name(body, target_of(each)) for each in descendants(update, *WRITES)} if update else set()
        return " ".join(names_in(body.of(update)) - counters)
    additions = (each for each in descendants(loop, "assignment_expression") if not is_memory(body, target_of(each)))
    return " ".join(body.field(each, "right") for each in additions if body.field(each, "operator") == "+=")


def _striding_loops(body: KernelBody, start: str, step: str) -> list[Node]:
    steps = dependents(body, [step]) - dependents(body, [start])
    return [loop for loop in body.find(*LOOPS) if start in body.text and names_in(_step(body, loop)) & steps]


def _only_places_threads(body: KernelBody, axis: str) -> bool:
    """Whether the block's index is only ever multiplied by the block's size: no result belongs to one block."""
    sizes = dependents(body, [f"blockDim.{each}" for each in AXES])
    for use in body.find("field_expression"):
        if body.of(use) == f"blockIdx.{axis}":
            whole = next(each for each in ancestors(use) if each.type.endswith(("statement", "declarator", "list")))
            if not names_in(body.of(whole)) & sizes:
                return False
    return True


def _only_in_position(body: KernelBody, thread_axis: str, block_axis: str) -> bool:
    """Whether the thread's index is only ever added to the block's offset, which does not move it."""
    offsets = dependents(body, [f"blockIdx.{block_axis}"])
    own = dependents(body, [f"threadIdx.{thread_axis}"]) - offsets
    for use in body.find("field_expression", "identifier"):
        if body.of(use) not in own or _WITHIN_A_WARP.match(body.text, use.end_byte):
            continue
        whole = next(
            each
            for each in ancestors(use)
            if each.type.endswith(("statement", "declarator", "list", "clause", "declaration"))
        )
        is_alias = whole.type == "init_declarator" and len(summands(body.field(whole, "value"))) == 1
        if not is_alias and not names_in(body.of(whole)) & offsets:
            return False
    return True


def _counts_on_threads(body: KernelBody, axis: str) -> bool:
    """Whether it takes a fixed number of threads for granted, as `if (tid < 64)` and `part[tid + 32]` do."""
    counters = {root_name(body, target_of(each)) for each in body.find(*WRITES) if not is_memory(body, target_of(each))}
    sizes = dependents(body, [f"blockDim.{each}" for each in AXES])
    in_grid = dependents(body, [f"blockIdx.{each}" for each in AXES])
    lanes = {root_name(body, each) for each in body.find("init_declarator") if _WITHIN_A_WARP.search(body.of(each))}
    own = dependents(body, [f"threadIdx.{axis}"]) - in_grid - sizes - counters - lanes
    for node in body.find("binary_expression"):
        operator, sides = body.field(node, "operator"), [body.of(each) for each in children(node)]
        for one, other in (sides, sides[::-1]):
            if one.strip("() ") not in own:
                continue
            if operator == "+" and other.isdecimal() and int(other) >= 32:
                return True
            if operator in _COMPARISONS and other not in ("0", "1", "32", "warpSize") and not names_in(other) & sizes:
                return True
    # A loop that starts at the thread's index covers its range only if it steps by the block's size.
    starts = [
        loop
        for loop in body.find("for_statement")
        if body.field(loop, "initializer").rstrip("; ").rpartition("=")[2].strip() in own
    ]
    return any(not names_in(body.field(loop, "update")) & sizes for loop in starts)
