"""Recognizes a weighted sum over a 2D window of a constant size."""

from collections.abc import Sequence

from kopt_daemon.search.recipes.catalogue import Values
from kopt_daemon.search.recipes.indexing import ClampedIndexing
from kopt_daemon.search.recipes.polynomial import ONE, IndexPolynomial
from kopt_daemon.search.recipes.reading import KernelReading, Summation, inlined, operands
from kopt_daemon.search.tuner.body import ancestors, children, condition_of
from kopt_daemon.search.tuner.effects import names_in
from kopt_daemon.source.text.brackets import wrapped
from kopt_daemon.source.text.syntax import descendants

_WIDEST = 15
"""A thread holds all the weights in registers."""


def recognize_stencil(reading: KernelReading) -> Values | None:
    output, bounds = reading.output, reading.bounds
    if len(reading.summations) != 1 or len(bounds) != 2 or output is None or not reading.is_plain:
        return None
    (summation,) = reading.summations
    loops = [each for each in map(reading.indexing.loop, summation.loops) if each and each.step == ONE]
    if len(loops) != 2 or len(summation.loops) != 2 or not reading.only_sums(summation):
        return None
    indexing = ClampedIndexing(reading.body, reading.indexing.keeping(*(each.counter for each in loops)).fixed)
    y, x = sorted(bounds, key=lambda name: output.index.coefficient(name) == ONE)
    images = [each for each in indexing.accesses(*summation.factors) if x in each.index.atoms]
    if len(images) != 1 or images[0].node not in summation.factors:
        return None
    (image,), stride = images, images[0].index.coefficient(y)
    down, across = sorted(loops, key=lambda each: image.index.coefficient(each.counter) == ONE)
    steps = [image.index.coefficient(each) for each in (x, across.counter, down.counter)]
    shift = image.index.without(y, x, down.counter, across.counter)
    window = [down.first, down.end - ONE, across.first, across.end - ONE]
    others = [inlined(indexing, each) for each in summation.factors if each != image.node]
    weight = " * ".join(map(wrapped, others)) if len(others) > 1 else "".join(others) or "1"
    epilogue = reading.epilogue(summation, (), reading.indexing)
    uniform = (stride, shift, *window, output.index.coefficient(y), output.index.without(y, x))
    if (
        not epilogue
        or [*steps, output.index.coefficient(x)] != [ONE, ONE, stride, ONE]
        or not indexing.is_uniform(*uniform)
        or any(map(indexing.is_size, names_in(" ".join(each.written() for each in window))))
        or indexing.is_local(weight, (down.counter, across.counter))
    ):
        return None
    shift_y = shift.coefficient(min(stride.atoms)) if len(stride.terms) == len(stride.atoms) == 1 else IndexPolynomial()
    at = IndexPolynomial.of(y) + shift_y, IndexPolynomial.of(x) + shift - shift_y * stride
    height, width = (bounds[name].written() for name in (y, x))
    edges = {*at, *(bounds[name] - ONE - place for name, place in zip((y, x), at, strict=True))}
    # The tests and clamps are on each tap's place, and `at` is that of the tile's element.
    taps = {y: IndexPolynomial.of(y) + IndexPolynomial.of(down.counter)}
    taps[x] = IndexPolynomial.of(x) + IndexPolynomial.of(across.counter)
    edges, tested = {each.substituted(taps) for each in edges}, _tested(indexing, summation)
    sizes = (reading.constant((each.end - each.first).written()) for each in loops)
    if (indexing.limits, tested) not in ((edges, set()), (set(), edges), (set(), set())):
        return None
    if any(size is not None and not 0 < size <= _WIDEST for size in sizes):
        return None
    if indexing.limits:
        pixel = _clamped(indexing, image.buffer, stride, at, [bounds[name] - ONE for name in (y, x)])
    elif tested:
        row, col = (each.written() for each in at)
        inside = f"{row} >= 0 && {row} < {height} && {col} >= 0 && {col} < {width}"
        element = f"{image.buffer}[(long long){wrapped(row)} * {wrapped(stride.written())} + {col}]"
        pixel = f"return {inside} ? {element} : {reading.body.types[image.buffer][:-1]}();"
    else:  # With no test of its own, the kernel reads an input that is larger than its output.
        last = {y: bounds[y] - ONE + window[1], x: bounds[x] - ONE + window[3]}
        pixel = _clamped(indexing, image.buffer, stride, at, [each.substituted(last) for each in at])
    return {
        "height": height,
        "width": width,
        "y": y,
        "x": x,
        "dy": down.counter,
        "dx": across.counter,
        "output": output.pointer(y, x),
        "output_row": output.index.coefficient(y).written(),
        "window": ", ".join(each.written() for each in window),
        "pixel": pixel,
        "weight": weight,
        **vars(epilogue),
    }


def _tested(indexing: ClampedIndexing, summation: Summation) -> set[IndexPolynomial] | None:
    """What must not be negative for a tap to count. None if the loops branch in another way."""
    body, found = indexing.body, set[IndexPolynomial]()
    for branch in descendants(summation.loops[0], "if_statement", "switch_statement"):
        skips = body.is_exit(branch, "continue") and branch.start_byte < summation.node.start_byte
        if not (skips or (len(children(branch)) == 2 and branch in ancestors(summation.node))):
            return None
        for test in operands(body, condition_of(branch), "||" if skips else "&&"):
            if (operator := body.field(test, "operator")) not in ("<", "<=", ">", ">="):
                return None
            left, right = map(indexing.value, children(test))
            margin = (left - right if ">" in operator else right - left) - IndexPolynomial.of(int("=" not in operator))
            found.add(IndexPolynomial() - margin - ONE if skips else margin)
    return found


def _clamped(
    indexing: ClampedIndexing,
    buffer: str,
    stride: IndexPolynomial,
    at: Sequence[IndexPolynomial],
    lasts: Sequence[IndexPolynomial],
) -> str:
    """Code that returns the element nearest to a row and column."""
    is_wide = any(indexing.body.types.get(atom, "int") != "int" for each in lasts for atom in each.atoms)
    places = (f"max({each.written()}, 0{'ll' * is_wide})" if indexing.limits else each.written() for each in at)
    ends = (f"(long long){wrapped(each.written())}" if is_wide else each.written() for each in lasts)
    row, col = (f"min({place}, {end})" for place, end in zip(places, ends, strict=True))
    return f"return {buffer}[(long long){row} * {wrapped(stride.written())} + {col}];"
