"""The inputs of each edge case: special values, other layouts, and other sizes."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch

from kopt_daemon.targets.python.runner import integers, sizes
from kopt_daemon.targets.python.runner.call_values import SerializedTensors
from kopt_daemon.targets.python.runner.contents import all_then_each, data_storages, unshared, with_tensors
from kopt_daemon.targets.python.runner.messages import Contents
from kopt_daemon.targets.python.runner.probed_inputs import ProbedInputs

_MEANS = {torch.float16: 100.0, torch.bfloat16: 16.0}
_PADDING = 64
_MOST_SPACED_BYTES = 1 << 28
_DECADES = ((0, 4), (4, 12), (12, 37), (-4, 0), (-12, -4), (-37, -12))


def _mask(rows: torch.Tensor) -> None:
    """Long leading runs, as a causal or padding mask has, and scattered ones. Each row keeps its last value."""
    rows[::2, : rows.shape[1] // 2] = -math.inf
    rows[1::2, :-1:3] = -math.inf


def _add_nan(rows: torch.Tensor) -> None:
    rows[::3, rows.shape[1] * 2 // 3] = math.nan


def _add_zeros(rows: torch.Tensor) -> None:
    rows.view(-1)[::14], rows.view(-1)[7::14] = 0.0, -0.0
    rows[1:2] = 0.0


def _shift(rows: torch.Tensor) -> None:
    rows.div_(float(rows[:1024].float().std()) or 1.0).add_(_MEANS.get(rows.dtype, 1000.0))


def _enlarge(rows: torch.Tensor) -> None:
    """Every product of two overflows fp16."""
    rows.copy_((rows / rows.abs().max()).mul_(100).add_(rows.sign(), alpha=260))


def _spread(decades: tuple[int, int], sign: int, rows: torch.Tensor) -> None:
    """Magnitudes between two powers of ten, as far as the type holds them. With a `sign` of 0, each keeps its own."""
    magnitudes = 10 ** torch.empty_like(rows, dtype=torch.float32).uniform_(*decades)
    rows.copy_(magnitudes.clamp_(max=min(torch.finfo(rows.dtype).max, 1e38)).mul_(sign or rows.sign()))


def _extreme(probe: ProbedInputs) -> Iterator[SerializedTensors]:
    """Values at which an output that has been constant so far may vary: beyond a threshold, or whole numbers."""
    spreads = (partial(_spread, decades, sign) for sign, decades in itertools.product((0, 1, -1), _DECADES))
    for spread in spreads:
        yield from _filled(spread, probe)
    yield from _filled(_round, probe)


def _round(rows: torch.Tensor) -> None:
    rows.mul_(8).round_()


def _filled(fill: Callable[[torch.Tensor], None], probe: ProbedInputs, only: str = "") -> Iterator[SerializedTensors]:
    """Other values, in tensors of any floating type or `only` of one."""
    data = data_storages(own := probe.own)
    views = {number: view for number in unshared(own) if (view := own.views[number]).storage in data and view.shape}
    numbers = [number for number, view in views.items() if only in ("", view.dtype)]
    for chosen in all_then_each(numbers):
        tensors = (packed := own.copy()).tensors()
        for number in chosen:
            fill(tensors[number].view(-1, tensors[number].shape[-1]))
        yield packed


def _misaligned(tensor: torch.Tensor) -> torch.Tensor:
    return _padding(tensor, [tensor.numel() + 1])[1:].view(tensor.shape)


def _padding(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """NaN shows a load past a row's end, even if it is then multiplied by 0."""
    return tensor.new_full(shape, math.nan if tensor.is_floating_point() else 1)


def _sliced(tensor: torch.Tensor) -> torch.Tensor | None:
    """The first columns of a wider tensor, which keeps the rows' alignment. Or every other element of a vector."""
    *outer, width = tensor.shape
    spaced = math.prod(outer) == 1
    wide = (*outer, 2 * width if spaced else width + min(_PADDING, width))
    if (math.prod(wide) - tensor.numel()) * tensor.element_size() > _MOST_SPACED_BYTES:
        return None
    return _padding(tensor, wide)[..., slice(None, None, 2) if spaced else slice(width)]


def _transposed(tensor: torch.Tensor) -> torch.Tensor | None:
    """The last two dimensions that are longer than 1 change places in memory."""
    pair = [axis for axis, size in enumerate(tensor.shape) if size > 1][-2:]
    return tensor.new_empty(tensor.transpose(*pair).shape).transpose(*pair) if len(pair) == 2 else None


def _laid_out(place: Callable[[torch.Tensor], torch.Tensor | None], probe: ProbedInputs) -> Iterator[SerializedTensors]:
    """The same values, in the memory that `place` gives for a tensor."""
    tensors = (own := probe.own).tensors()
    for chosen in all_then_each([number for number in unshared(own) if tensors[number].numel() > 1]):
        placed = {n: new.copy_(tensors[n]) for n in chosen if (new := place(tensors[n])) is not None}
        if (packed := with_tensors(own, placed)).views != own.views:
            yield packed


EDGE_INPUTS: dict[Contents, Callable[[ProbedInputs], Iterator[SerializedTensors]]] = {
    "extreme": _extreme,
    "masked": partial(_filled, _mask),
    "nan": partial(_filled, _add_nan),
    "zeros": partial(_filled, _add_zeros),
    "shifted": partial(_filled, _shift),
    "overflowing": partial(_filled, _enlarge, only="float16"),
    "sliced": partial(_laid_out, _sliced),
    "transposed": partial(_laid_out, _transposed),
    "misaligned": partial(_laid_out, _misaligned),
    "integers": integers.planted,
    "unread": ProbedInputs.unread,
    "in place": ProbedInputs.in_place,
    "empty": sizes.emptied,
    "ragged": sizes.ragged,
    "doubled": sizes.doubled,
    "wide": partial(sizes.lengthened, -1),
    "tall": partial(sizes.lengthened, 0),
}
"""Each gives inputs to try until the reference takes one: first with every tensor changed, then with fewer."""
