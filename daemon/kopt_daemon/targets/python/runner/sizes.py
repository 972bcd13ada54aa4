"""A function's inputs at other sizes than the user gave: none, ragged, doubled, and long in one dimension."""

import math
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from kopt_daemon.targets.python.runner.call_values import SerializedTensors, is_sparse
from kopt_daemon.targets.python.runner.contents import all_then_each, data_storages, unshared, with_tensors
from kopt_daemon.targets.python.runner.probed_inputs import ProbedInputs
from kopt_daemon.targets.python.runner.reference_runs import call_reference

_INDICES = (torch.int32, torch.int64)
_LEAST_SIZE = 8
"""Smaller ones, such as three coordinates, are part of a function's meaning."""
_LONG = 16384
_TILE = 32
_MOST_BYTES = {"cpu": 1 << 27, "cuda": 1 << 30}
"""Of any one tensor that the reference takes or makes."""
_MOST_SECONDS = 4.0
_INDEXING = re.compile(
    "etitem|index|gather|scatter|embedding|take|put|one_hot|_loss|cross_entropy|interleave|segment|sparse|div|mod|remainder"
)


def emptied(probe: ProbedInputs) -> Iterator[SerializedTensors]:
    """The first dimension becomes 0: in all tensors that have it, then in the first alone."""
    own = probe.own
    batch = next((view.shape[0] for view in own.views if view.shape), 0)
    if not batch or any(type(each) is int and each == batch for each in own.arguments()):
        return
    numbers = [number for number, view in enumerate(own.views) if view.shape[:1] == (batch,)]
    for chosen in all_then_each(numbers)[:2]:
        indices = {number for number, each in enumerate(own.tensors()) if each.dtype in _INDICES}
        if probe.own_kernels and indices - {*chosen}:  # A kernel would follow them into an empty table.
            return
        views = list(own.views)
        for number in chosen:
            views[number] = views[number].model_copy(update={"shape": (0, *views[number].shape[1:])})
        yield SerializedTensors(own.skeleton, tuple(views), own.storages)


def ragged(probe: ProbedInputs) -> Iterator[SerializedTensors]:
    """Equal sizes shrink alike to an odd one: all of them, then one at a time. Not one that an argument states."""
    own = probe.own
    stated = [each for each in own.arguments() if type(each) is int]
    smaller = {size: size - 3 - size % 2 for size in _sizes(own) if size not in stated}
    for chosen in all_then_each([size for size, new in smaller.items() if _may_shrink(own, size, new)]):
        yield _resized(own, {size: smaller[size] for size in chosen})


def doubled(probe: ProbedInputs) -> Iterator[SerializedTensors]:
    """Equal sizes grow alike: all of them, then one at a time."""
    own, sizes = probe.own, [size for size in _sizes(probe.own) if _may_grow(probe.own, size)]
    choices = all_then_each(sizes)
    if probe.own_kernels:
        # A kernel checks no bounds, so its tensors must stay in proportion, and no integer may describe them.
        integers = _indices(own) or any(type(each) is int for each in own.arguments())
        choices = [] if integers else choices[:1]
    if not choices or _bytes_load(own) > 1 or (load := _load(probe, own.copy())) is None:
        return
    for chosen in choices:
        axes = max(sum(size in chosen for size in view.shape) for view in own.views)
        larger = {size: 2 * size for size in chosen}
        if load * 2 ** (axes + 1) <= 1 and _load(probe, _resized(own, larger)) is not None:
            yield _resized(own, larger)


def lengthened(axis: int, probe: ProbedInputs) -> Iterator[SerializedTensors]:
    """That axis of the largest tensor grows past what one block holds: at that axis alone, or wherever its size stands.

    It grows by whole multiples, which a tile that divided it still divides. The other sizes shrink to make room.
    """
    own, sizes = probe.own, _sizes(probe.own)
    shape = max((view.shape for view in own.views), key=math.prod, default=())
    if len(shape) < (1 if axis else 2) or (size := shape[axis]) not in sizes or not _may_grow(own, size):
        return
    halved = {each: each // math.gcd(each // _TILE, 1 << 30) for each in sizes if not each % _TILE}
    smaller = {old: new for old, new in halved.items() if new < old and _may_shrink(own, old, new)}
    is_shared = any(view.shape.count(size) > 1 for view in own.views)
    for others in (smaller, {}) if smaller else ({},):
        for only in (axis, None) if is_shared else (None,):
            if packed := _longest(probe, size, others, only):
                yield packed


def _longest(probe: ProbedInputs, size: int, others: Mapping[int, int], axis: int | None) -> SerializedTensors | None:
    """Doubles step by step, since the reference may have a limit, or a cost that grows with the size's square."""

    def grown(factor: int) -> SerializedTensors:
        return _resized(probe.own, others, (size, size * factor, axis))

    factor, taken, most = 1, 1, max(2, _LONG // size + 1)
    while taken < most and (load := _load(probe, grown(factor))) is not None:
        taken, factor = factor, min(2 * factor, most)
        if 4 * load > 1:
            break
    return grown(taken) if taken > 1 else None


def _sizes(own: SerializedTensors) -> list[int]:
    """Those that may change."""
    sizes = [*dict.fromkeys(size for view in own.views for size in view.shape if size >= _LEAST_SIZE)]
    return sizes if len(unshared(own)) == len(own.views) else []


def _indices(own: SerializedTensors) -> list[torch.Tensor]:
    return [each for each in own.tensors() if each.dtype in _INDICES and each.numel()]


def _top_index(own: SerializedTensors) -> int:
    return max((int(each.max()) for each in _indices(own)), default=0)


def _may_shrink(own: SerializedTensors, size: int, new: int) -> bool:
    """Not if indices or lengths reach it, or index a flattened tensor: one past the end would cost a GPU's context."""
    top = _top_index(own)
    return not new <= top <= size and top <= max(_sizes(own))


def _may_grow(own: SerializedTensors, size: int) -> bool:
    """Not if offsets end at it, or if repeats would spoil sorted or distinct indices."""
    rows = (each.view(-1, each.shape[-1])[0] for each in _indices(own) if size in each.shape)
    is_ordered = any(bool((row[1:] >= row[:-1]).all()) or len(row.unique()) == len(row) for row in rows)
    return not is_ordered and _top_index(own) != size


def _resized(
    own: SerializedTensors, sizes: Mapping[int, int], long: tuple[int, int, int | None] = (0, 0, None)
) -> SerializedTensors:
    """`sizes` are new ones by old. `long` takes precedence: an old size, its new one, and the only axis if any."""
    (old, new, only), data = long, data_storages(own)

    def shape_of(shape: Sequence[int]) -> list[int]:
        axes = range(len(shape)) if only is None or not shape else [only % len(shape)]
        return [new if size == old and axis in axes else sizes.get(size, size) for axis, size in enumerate(shape)]

    pairs = enumerate(zip(own.tensors(), own.views, strict=True))
    packed = with_tensors(
        own, {n: _fitted(each, shape_of(view.shape), view.storage in data) for n, (each, view) in pairs}
    )
    stated = {**sizes, old: new}
    if not any(type(each) is int and stated.get(each, each) != each for each in own.arguments()):
        return packed
    arguments = (stated.get(each, each) if type(each) is int else each for each in packed.arguments())
    return SerializedTensors.of(tuple(arguments), packed.storages[0].device)


def _fitted(tensor: torch.Tensor, shape: Sequence[int], is_data: bool) -> torch.Tensor:
    """Cut or repeated. Data is drawn anew and rises along each longer axis, or a part would have the whole's mean."""
    longer = [axis for axis, size in enumerate(shape) if size > tensor.shape[axis]]
    if longer and is_data:
        drawn = tensor.view(-1)[torch.randint(tensor.numel(), tuple(shape), device=tensor.device)]
        for axis in longer:
            drawn.transpose(axis, -1).mul_(torch.linspace(0.5, 1, shape[axis], device=tensor.device))
        return drawn
    part = tensor[tuple(map(slice, shape))]
    repeats = [size // part.shape[axis] if axis in longer else 1 for axis, size in enumerate(shape)]
    return part.repeat(repeats) if longer else part.clone(memory_format=torch.contiguous_format)


class Rehearsal(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Sees the reference's largest temporary, such as attention's scores, and checks its indices on the CPU first.

    A longer input may overrun a table of positions, which on a GPU would cost the context and not raise an error.
    """

    bytes = 0

    def __torch_function__(
        self, function: Callable[..., Any], _types: object, arguments: Any = (), keywords: Any = None
    ) -> Any:
        given = arguments, keywords or {}
        has_indices = any(torch.is_tensor(x) and x.dtype in _INDICES and x.is_cuda for x in tree_leaves(given))
        if has_indices and _INDEXING.search(getattr(function, "__name__", "")):
            copies, named = tree_map_only(torch.Tensor, torch.Tensor.cpu, given)
            function(*copies, **named)
        result = function(*arguments, **given[1])
        if isinstance(result, torch.Tensor) and not is_sparse(result):
            self.bytes = max(self.bytes, result.nbytes)
        return result


def _bytes_load(packed: SerializedTensors, made: int = 0) -> float:
    return float(max(made, *(each.nbytes for each in packed.storages)) / _MOST_BYTES[packed.storages[0].device.type])


def _load(probe: ProbedInputs, packed: SerializedTensors) -> float | None:
    """The share of the allowed memory or time that the reference needs for these inputs. None if it refuses them."""
    started = time.thread_time()
    try:
        with Rehearsal() as rehearsal:
            call_reference(probe.runtime, probe.reference, packed)
        probe.runtime.synchronize()
    except Exception:
        return None
    return max(_bytes_load(packed, rehearsal.bytes), (time.thread_time() - started) / _MOST_SECONDS)
