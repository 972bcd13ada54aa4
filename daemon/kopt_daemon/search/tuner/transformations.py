"""Every transformation that the tuner knows.

To add one, write a precondition and a rewrite of a `KernelDraft`, as geometry.py does, and list them here.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from kopt_daemon.search.tuner import (
    accumulators,
    aliasing,
    arithmetic,
    coarsen,
    geometry,
    hints,
    privatize,
    register_tile,
    shared_tile,
    vectorize,
    vectorize_rows,
    warp_rows,
)
from kopt_daemon.search.tuner.draft import KernelDraft

STRUCTURE, PARTITION, HINTS = STAGES = range(3)
"""The stages, in the order searched: the algorithm and memory layout, the partition of work among threads and blocks,
then hints to the compiler. Each decides what is best in the next."""


@dataclass(frozen=True)
class Transformation:
    name: str
    choices: tuple[str, ...]
    precondition: Callable[[KernelDraft], bool]
    """What any choice needs of the kernel, which is in the form that `normal_form` gives it."""
    apply: Callable[[KernelDraft, str], KernelDraft | None]
    """Returns None where this choice does not fit, or there is nothing to transform."""
    stage: int
    """One of `STAGES`: when the search tries it. Its place in `TRANSFORMATIONS` says when it is applied."""
    label: str
    """For reports, with `{}` for the choice."""
    removes: tuple[str, ...] = ()
    """The codes of the findings that it may remove. With no GPU, it is tried only where one of them is predicted."""
    partners: tuple[Mapping[str, str], ...] = ()
    """Other knobs' settings, with each of which it is tried too, since it may apply or pay only beside them."""
    as_written: bool = False
    """Whether it takes the author's text in place of the normal form, and each helper that only this kernel uses."""

    def __call__(self, draft: KernelDraft, choice: str) -> KernelDraft | None:
        return self.apply(draft, choice) if self.precondition(draft) else None


_ON = ("on",)
_ACCESS = ("uncoalesced-access",)

_FEWER_BLOCKS = ({"coarsen-by": "x16"}, {"shrink-grid": "16"})
_COARSENED = ({"coarsen-by": "x4"},)

TRANSFORMATIONS = (
    Transformation("multiply-powers", _ON, hints.is_parsed, arithmetic.multiply_powers,
                   STRUCTURE, "powers as products", as_written=True),
    Transformation("float-literals", _ON, hints.is_parsed, arithmetic.narrow_literals,
                   STRUCTURE, "float arithmetic kept in float", as_written=True),
    Transformation("reciprocals", arithmetic.RECIPROCALS, hints.is_parsed, arithmetic.multiply_by_reciprocals,
                   STRUCTURE, "reciprocals {}", partners=_COARSENED, as_written=True),
    Transformation("unroll-fully", _ON, hints.is_parsed, hints.unroll_fully,
                   HINTS, "constant loops unrolled", as_written=True),
    Transformation("unroll-helpers", ("4", "8"), hints.is_helper, hints.unroll_loops,
                   HINTS, "helpers' loops unrolled by {}", as_written=True),
    Transformation("restrict", _ON, lambda draft: draft.has_own_buffers, aliasing.restrict_pointers,
                   STRUCTURE, "pointers restricted", partners=_COARSENED, as_written=True),
    Transformation("register-sums", _ON, hints.is_parsed, accumulators.sum_in_registers,
                   STRUCTURE, "sums kept in registers"),
    Transformation("swap-axes", ("y", "z"), geometry.can_swap_axes, geometry.swap_axes,
                   STRUCTURE, "thread axes x and {} swapped", _ACCESS),
    Transformation("stage-store", ("8", "4"), shared_tile.can_stage_store, shared_tile.stage_store,
                   STRUCTURE, "store staged through a shared tile, block 32x{}", _ACCESS),
    Transformation("block-shape", geometry.BLOCKS, geometry.owns_block, geometry.resize_block,
                   PARTITION, "block {}", ("low-occupancy", "small-grid", *_ACCESS), partners=({"swap-axes": "z"},)),
    Transformation("warp-per-row", warp_rows.LANES, warp_rows.can_share_rows, warp_rows.warp_per_row,
                   STRUCTURE, "{} lanes for each row", ("small-grid", *_ACCESS),
                   partners=({"register-sums": "on"}, {"block-shape": "128"}, {"block-shape": "32x8"})),
    Transformation("register-tile", ("4x4", "2x4", "4x8", "1x4", "1x8", "4", "2", "8"), register_tile.can_tile,
                   register_tile.register_tile, PARTITION, "{} outputs a thread"),
    Transformation("fold-rows", ("4", "8", "2"), shared_tile.can_fold_rows, shared_tile.fold_rows,
                   PARTITION, "{} tile rows a thread"),
    Transformation("pad-shared", ("1", "2", "8"), hints.is_parsed, hints.pad_shared,
                   STRUCTURE, "shared rows padded by {}", ("bank-conflict",)),
    Transformation("grid-scale", ("2", "4", "8", "32", "0.5", "0.25", "0.0625"), geometry.can_scale_grid,
                   geometry.scale_grid, PARTITION, "grid times {}", ("small-grid",)),
    Transformation("shrink-grid", ("4", "16", "2", "8", "64", "256", "1024"), geometry.can_shrink_grid,
                   geometry.shrink_grid, PARTITION, "grid divided by {}"),
    Transformation("vectorize", ("16", "32", "8"), coarsen.has_one_item, vectorize.vectorize,
                   PARTITION, "{}-byte accesses", ("narrow-access",)),
    Transformation("vectorize-rows", ("16", "8"), hints.is_parsed, vectorize_rows.vectorize_rows,
                   PARTITION, "{}-byte accesses along rows", ("narrow-access",)),
    Transformation("coarsen-by", coarsen.FACTORS, coarsen.has_one_item, coarsen.coarsen,
                   PARTITION, "coarsened {}"),
    Transformation("private-bins", _ON, privatize.can_share_bins, privatize.privatize_atomics,
                   STRUCTURE, "atomics in shared memory", ("atomic-contention",), partners=_FEWER_BLOCKS),
    Transformation("merge-atomics", ("thread", "warp"), hints.is_parsed, accumulators.merge_atomics,
                   STRUCTURE, "one atomic for each {}",
                   partners=(*_FEWER_BLOCKS, {"coarsen-by": "y8"})),
    Transformation("unroll-by", ("4", "8", "16"), hints.is_parsed, hints.unroll_loops,
                   HINTS, "loops unrolled by {}"),
    Transformation("launch-bounds", tuple(hints.RESIDENT_THREADS), hints.can_bound_launch, hints.bound_launch,
                   HINTS, "{} launch bounds", ("register-spill",)),
)  # fmt: skip
"""In the order in which they are applied."""
