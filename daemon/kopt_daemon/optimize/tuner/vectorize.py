"""Wide accesses: each thread moves several neighbouring items of an array with one load or store."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from kopt_daemon.optimize.tuner.body import LOOPS, Body, mentions, replacing
from kopt_daemon.optimize.tuner.draft import Draft
from kopt_daemon.optimize.tuner.elementwise import Elementwise, Stream, find_elementwise, find_stream
from kopt_daemon.optimize.tuner.guards import without_early_return
from kopt_daemon.optimize.tuner.single_store import without_unused
from kopt_daemon.source.lines import Replacement
from kopt_daemon.source.syntax import descendants

WIDTHS = ("16", "32", "8")
_WIDEST_INSTRUCTION = 16


def vectorize(draft: Draft, value: str) -> Draft | None:
    """`value` is the bytes that a thread takes from the array with the largest items."""
    layout = draft.layout
    if layout is None or any(axis.repeats for axis in layout.axes):
        return None
    draft, axis = without_early_return(draft), layout.axes[0]
    body = draft.body
    found = find_elementwise(body, axis.threads_name)
    if found is None:
        return None
    narrow = (name for name, size in draft.item_bytes.items() if size < _WIDEST_INSTRUCTION)
    streams = [stream for name in narrow if (stream := find_stream(body, found, name))]
    count = int(value) // max((draft.item_bytes[stream.name] for stream in streams), default=int(value))
    shrinks = bool(axis.extent) and axis.tile == axis.threads > 1 and found.statement == body.statements[-1]
    if count < 2 or (found.declaration and not shrinks):
        return None
    draft, lanes = draft.with_constant("kLanes", count)
    draft, pack = draft.with_declaration("Pack", lambda name: body.render("pack", name=name, lanes=lanes))
    edits: list[Replacement] = [replacing(found.statement, _tiles(draft, found, streams, lanes, pack))]
    if declaration := found.declaration:
        following = body.text[declaration.end_byte :]
        edits.append((declaration.start_byte, len(body.text) - len(following.lstrip()), ""))
    draft = draft.edited(*edits)
    layout = layout.with_axis(0, replace(axis, repeats=lanes)) if shrinks else layout
    # A grid-stride loop's start and stride may have had names of their own.
    return replace(draft, kernel=without_unused(draft.kernel, holding="blockDim.x"), layout=layout)


def _tiles(draft: Draft, found: Elementwise, streams: Sequence[Stream], lanes: str, pack: str) -> str:
    body = draft.body
    names = {name: draft.local_name(name) for name in ("aligned", "tile", "start", "first", "lane")}
    packs = {stream.name: draft.local_name(f"{stream.name}_pack") for stream in streams}
    in_packs = [replacing(use, f"{packs[each.name]}.item[{names['lane']}]") for each in streams for use in each.uses]
    wide = _work(body, found, in_packs)
    tests = [f"(size_t){stream.name} % sizeof({pack}<{stream.type}>) == 0" for stream in streams]
    return body.render(
        "vectorize",
        **names,
        found=found,
        bound=found.bound if re.fullmatch(r"[\w.]+", found.bound) else f"({found.bound})",
        tests=[*tests, *_kept_apart(draft, found, streams)],
        streams=streams,
        packs=packs,
        pack=pack,
        lanes=lanes,
        wide=wide,
        needs_index=mentions(wide, found.index),
        narrow=_work(body, found, []),
    )


def _work(body: Body, found: Elementwise, edits: Sequence[Replacement]) -> str:
    work = found.work
    if work.type != "compound_statement":
        return body.excerpt(work.start_byte, work.end_byte, edits)
    return body.excerpt(work.start_byte + 1, work.end_byte - 1, edits).replace("\n" + body.indent, "\n")


def _kept_apart(draft: Draft, found: Elementwise, streams: Sequence[Stream]) -> Iterator[str]:
    """A caller may pass one buffer twice. What follows a store must then see it, which a loaded pack would not."""
    header, sizes = draft.kernel[: draft.body.block.start_byte], draft.item_bytes
    shared = [each for each in streams if not re.search(rf"__restrict(__)?\s+(const\s+)?{each.name}\b", header)]
    in_loop = any(descendants(found.work, *LOOPS))

    def follows(stored: Stream, other: Stream) -> bool:
        return any(in_loop or use.start_byte >= write.end_byte for write in stored.writes for use in other.uses)

    for one, other in itertools.combinations(shared, 2):
        if sizes[one.name] == sizes[other.name] and (follows(one, other) or follows(other, one)):
            yield f"(size_t){one.name} != (size_t){other.name}"
