"""Other inputs and weights than a problem's own: other magnitudes, and what the edge cases are built with."""

import math

import torch

from kopt_daemon.targets.python.runner.call_values import SerializedTensors, is_sparse, view_of
from kopt_daemon.targets.python.runner.messages import Contents
from kopt_daemon.targets.python.runner.shared_memory import as_bytes

_FACTORS = {"signed": 1.0, "large": 100.0, "small": 1 / 16}
_LARGE_FOR_HALF = 8.0
_PEEK = 4096
_ORDERED = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float32)
_MOST_ALONE = 3


def data_storages(packed: SerializedTensors) -> dict[int, tuple[torch.Tensor, float, float]]:
    """With their ranges. Left out are masks and counts, which hold whole numbers, and buffers full of poison."""
    found = {}
    for number, values in packed.floats().items():
        low, high = map(float, values.aminmax())
        if math.isnan(low):
            low, high = map(float, values.nan_to_num(0, math.inf, -math.inf).aminmax())
        some = values[:: values.numel() // _PEEK | 1].nan_to_num()
        if math.isfinite(high - low) and low < high and not bool((some == some.round()).all()):
            found[number] = values, low, high
    return found


def vary(packed: SerializedTensors, contents: Contents) -> bool:
    """In place; False if there was nothing to vary. Equal values stay equal, so zeros and symmetry survive."""
    data = data_storages(packed).values()
    for values, low, high in data:
        if low >= 0 or high <= 0:
            zeros = values == 0
            values.sub_((low + high) / 2).mul_(2).masked_fill_(zeros, 0)
        elif contents == "signed":
            values.neg_()
        values.mul_(_LARGE_FOR_HALF if contents == "large" and values.dtype == torch.float16 else _FACTORS[contents])
    return bool(data)


def rescale(packed: SerializedTensors, seed: int) -> None:
    """Fresh contents from an input function that ignores its seed."""
    data = data_storages(packed).values()
    for values, _, _ in data:
        values.mul_(0.5 + seed % 1009 / 2018)
    if not data:
        _rotate_whole_numbers(packed, seed)


def _rotate_whole_numbers(packed: SerializedTensors, seed: int) -> None:
    """Keys and indices stay within their range. Sorted ones, such as offsets, are left as they are."""
    for tensor in {view.storage: each for view, each in zip(packed.views, packed.tensors(), strict=True)}.values():
        plain = tensor.is_contiguous() and tensor.numel() > 1 and tensor.dtype in _ORDERED
        if plain and bool((tensor[..., 1:] < tensor[..., :-1]).any()):
            tensor.copy_(tensor.roll(1 + seed % (tensor.numel() - 1)))


def nudged(packed: SerializedTensors, least: float = 0.0) -> SerializedTensors:
    """A copy in which each value is a rounding away, or up to the share `least` if that is more."""
    copy, own = packed.copy(), packed.floats()
    for values in copy.floats().values():  # A mask's infinities would hide the data among them.
        values.nan_to_num_(math.nan, 0, 0)
    for number, (values, _, _) in data_storages(copy).items():
        share = max(torch.finfo(values.dtype).eps, least)
        values.addcmul_(values, torch.empty_like(values).uniform_(-1, 1), value=share)
        values.copysign_(own[number])  # Adding to -0 gave +0.
    for number, values in copy.floats().items():
        torch.where(own[number].isinf(), own[number], values, out=values)
    return copy


def all_then_each(numbers: list[int]) -> list[list[int]]:
    return [numbers, *([number] for number in numbers[:_MOST_ALONE])] if len(numbers) > 1 else [numbers] * len(numbers)


def unshared(packed: SerializedTensors) -> list[int]:
    """The numbers of the contiguous tensors that have their storage to themselves."""
    storages = [view.storage for view in packed.views]
    tensors = enumerate(packed.tensors())
    return [number for number, each in tensors if each.is_contiguous() and storages.count(storages[number]) == 1]


def with_tensors(own: SerializedTensors, tensors: dict[int, torch.Tensor]) -> SerializedTensors:
    """Those of these numbers, which must have had their storages to themselves, are replaced."""
    views, storages = list(own.views), list(own.storages)
    for number, tensor in tensors.items():
        old = views[number]
        views[number] = view_of(tensor, old.storage).model_copy(update={"parameter": old.parameter})
        storages[old.storage] = as_bytes(tensor.untyped_storage())
    return SerializedTensors(own.skeleton, tuple(views), storages)


def weights_of(model: object) -> list[torch.Tensor]:
    return list(model.parameters()) if isinstance(model, torch.nn.Module) else []


def copy_weights(source: object, target: object) -> bool:
    """Loads the parameters and buffers that have the same name and shape in both. False if they were all equal."""
    if not (isinstance(source, torch.nn.Module) and isinstance(target, torch.nn.Module)):
        return False
    theirs, own = (
        {name: each for name, each in model.state_dict().items() if type(each) is torch.Tensor and not is_sparse(each)}
        for model in (source, target)
    )
    shared = {name: each for name, each in theirs.items() if name in own and own[name].shape == each.shape}
    differs = any(not torch.equal(own[name], each.to(own[name])) for name, each in shared.items())
    target.load_state_dict(shared, strict=False)
    return differs


def plain_weights(model: object) -> list[torch.Tensor]:
    """Those that are all ones or all zeros, as a norm's start out. A kernel that ignored them would still match."""
    floats = (
        each for each in weights_of(model) if each.is_floating_point() and each.numel() > 1 and not is_sparse(each)
    )
    return [each for each in floats if (first := float(each.reshape(-1)[0])) in (0, 1) and bool((each == first).all())]


def vary_weights(model: object) -> list[tuple[int, float]]:
    """In place, and alike in any model that has the same plain weights. Returns their sizes and old values."""
    varied = []
    for weight in plain_weights(model):
        value = float(weight.reshape(-1)[0])
        wave = torch.arange(weight.numel(), dtype=torch.float64).mul(1.7).add(1 + value).sin()
        weight.add_((wave / 4).to(weight).view(weight.shape))
        varied.append((weight.numel(), value))
    return sorted(varied)
