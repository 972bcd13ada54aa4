"""A function's integer inputs with special values among them, such as padding and an ignored label."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import torch

from kopt_daemon.targets.python.runner.call_values import SerializedTensors
from kopt_daemon.targets.python.runner.contents import all_then_each, unshared
from kopt_daemon.targets.python.runner.probed_inputs import ProbedInputs
from kopt_daemon.targets.python.runner.reference_runs import call_reference, ignores_padding
from kopt_daemon.targets.python.runner.sizes import Rehearsal

_USUAL = (0, -1, -100)
_TYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_MOST_TENSORS, _MOST_VALUES = 4, 8
_STEP = 3
_UNREHEARSED = re.compile(r"torch\.compile|jit\.(?:script|trace)|torch\.ops|cupy|numba")


def planted(probe: ProbedInputs) -> Iterator[SerializedTensors]:
    """Each tensor gets the values that the reference handles there, which are found one at a time."""
    tensors = probe.own.tensors()
    offered = {number: values for number in unshared(probe.own) if (values := _values_for(tensors[number], probe))}
    if not offered:
        return
    usual = _nan_count(probe, probe.own.copy())

    def is_handled(values: Mapping[int, Sequence[int]]) -> bool:
        with suppress(Exception):  # The reference does not take them.
            if _nan_count(probe, _with(probe.own, values)) <= usual < math.inf:
                is_padded = probe.runtime.launches.padding is not None
                return not is_padded or ignores_padding(probe.runtime, probe.reference, _with(probe.own, values))
        return False

    handled = {n: [each for each in offered[n] if is_handled({n: [each]})] for n in [*offered][:_MOST_TENSORS]}
    for chosen in all_then_each([number for number, values in handled.items() if values]):
        if is_handled(together := {number: handled[number] for number in chosen}):
            yield _with(probe.own, together)


def _values_for(tensor: torch.Tensor, probe: ProbedInputs) -> list[int]:
    """None for offsets and permutations, whose order is their meaning."""
    flat = tensor.view(-1)
    if tensor.dtype not in _TYPES or bool((flat[1:] >= flat[:-1]).all()):
        return []
    (low, high), kind = map(int, flat.aminmax()), torch.iinfo(tensor.dtype)
    if high - low + 1 == len(flat) and _is_distinct(flat):
        return []
    # Masks and quantized data have no padding, unless the code names it.
    is_mask = (low, high) == (0, 1)
    values = [*(() if is_mask or kind.bits < 32 else _USUAL), *(n for n in probe.literals if n < 0 or not is_mask)]
    least, most = kind.min, kind.max
    if probe.own_kernels or _UNREHEARSED.search(probe.runtime.text):  # Nothing would stop an index out of range.
        least, most = low if probe.runtime.launches.padding is None else max(least, min(low, *_USUAL)), high
    return [each for each in dict.fromkeys(values) if least <= each <= most][:_MOST_VALUES]


def _is_distinct(flat: torch.Tensor) -> bool:
    return len(flat.unique()) == len(flat)


def _with(own: SerializedTensors, values: Mapping[int, Sequence[int]]) -> SerializedTensors:
    """Distinct integers stay so, since a scatter may write repeated ones in any order."""
    tensors = (packed := own.copy()).tensors()
    for order, (number, chosen) in enumerate(values.items()):
        flat = tensors[number].view(-1)
        places = flat[order % _STEP :: _STEP]  # Apart, or one tensor's padding would hide another's.
        if _is_distinct(flat):
            for place, value in zip(places[: len(chosen)], [each for each in chosen if each not in flat], strict=False):
                place.fill_(value)
        else:
            for start, value in enumerate(chosen):
                places[start :: len(chosen)] = value
    return packed


def _nan_count(probe: ProbedInputs, packed: SerializedTensors) -> float:
    """In all that the reference leaves. Infinite if it raises."""
    try:
        with Rehearsal():
            _, outputs, _ = call_reference(probe.runtime, probe.reference, packed)
        return sum(int((each != each).sum()) for each in (*outputs, *packed.tensors()))
    except Exception:
        return math.inf
