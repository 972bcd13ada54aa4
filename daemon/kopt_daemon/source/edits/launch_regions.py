"""Finds the host code that a candidate has put in place of each launch: its *region*.

A region replaces the launch's statement, its opt-in to shared memory, and the variables that only those read.
"""

import re
from collections.abc import Iterator, Sequence
from re import Match
from typing import NamedTuple

from kopt_daemon.core.errors import InputError
from kopt_daemon.source.declarations.statements import Statement, parse_statements, read_declaration
from kopt_daemon.source.declarations.symbols import Piece
from kopt_daemon.source.edits.geometry_locals import Local, declared_locals, ranges_to_delete, used_only_in
from kopt_daemon.source.edits.launch_rules import opt_in_calls
from kopt_daemon.source.launches.recording import RETURN_ON_ERROR
from kopt_daemon.source.launches.sites import LaunchSite
from kopt_daemon.source.preprocessing.preprocessor import Range, blank_ranges
from kopt_daemon.source.text.brackets import closing
from kopt_daemon.source.text.lines import differences
from kopt_daemon.source.text.tokens import identifiers, line_of, located_tokens, spell, tokens

HOLE = "<launch>"
_LAMBDA = re.compile(r"[=(,]\s*\[[^][;]*\]\s*(?:\([^;{}]*?\)\s*)?(?:mutable\s*)?(?:->[^;{}]*)?\{")
_DEPTHS = dict.fromkeys("([{", 1) | dict.fromkeys(")]}", -1)


class RegionMatch(NamedTuple):
    fixed: list[str]
    """The function's tokens that stay, with `HOLE` for each region."""
    regions: list[Range]
    private: list[Local]
    """The candidate's variables outside the regions that only they read."""


def match_regions(old: Piece, sites: Sequence[LaunchSite], new: Piece, kernel_name: str) -> RegionMatch:
    """`sites` are the launches in `old`, and `new` is that function in the candidate."""
    code = old.file.code
    holes = [(site.span.start, _statement_end(code, site)) for site in sites]
    opt_ins = [each.span() for each in opt_in_calls(code, (old.start, old.end), kernel_name)]
    fixed = _without(old, holes, opt_ins)[0]
    words = located_tokens(new.file.live_text, new.start, new.end)
    for regions in _alignments(fixed, words, _skippable(new, words), spell(tokens(old.text))):
        kept, private = _without(new, regions)
        if kept == fixed:
            for region in regions:
                _check_fit(new, region)
            return RegionMatch(fixed, regions, private)
    raise InputError(
        f"The host code of {new.names[0]} changed away from the launch{_first_change(fixed, new)}. New host code goes "
        f"where the launch of {kernel_name} stands; only int and dim3 variables that feed it may change elsewhere."
    )


def _statement_end(code: str, site: LaunchSite) -> int:
    following = located_tokens(code, site.span.end, site.span.end + 200)[:1]
    if not following or following[0][0] != ";":
        raise InputError(f"The launch at line {site.line} is part of an expression, so only its geometry may change.")
    return following[0].end()


def _without(piece: Piece, holes: Sequence[Range], dropped: Sequence[Range] = ()) -> tuple[list[str], list[Local]]:
    code, inside = piece.file.code, [*holes, *dropped]
    outside = [each for each in declared_locals(code, (piece.start, piece.end)) if not _within(each.statement, holes)]
    private = used_only_in(code, outside, inside)
    gone = [*inside, *ranges_to_delete(private)]
    words = located_tokens(piece.file.live_text, piece.start, piece.end)
    placed = [(each.start(), 1, each[0]) for each in words if not _within(each.span(), gone)]
    return [word for *_, word in sorted([*placed, *((start, 0, HOLE) for start, _ in holes)])], private


def _within(span: Range, ranges: Sequence[Range]) -> bool:
    return any(start <= span[0] < end for start, end in ranges)


def _skippable(piece: Piece, words: Sequence[Match[str]]) -> dict[int, list[int]]:
    """For each token that starts what a variable's removal would delete, the tokens at which that could end."""
    starts = [each.start() for each in words]
    found: dict[int, list[int]] = {}
    for local in declared_locals(piece.file.code, (piece.start, piece.end)):
        for span in {local.statement, *ranges_to_delete([local])}:
            first, last = (sum(start < edge for start in starts) for edge in span)
            found.setdefault(first, []).append(last)
    return found


def _alignments(
    fixed: list[str], words: Sequence[Match[str]], skippable: dict[int, list[int]], original: str
) -> Iterator[list[Range]]:
    """Each way to read the candidate's tokens as `fixed`, with whole statements in its holes.

    A declaration that the `original` has too stays outside if it can, since it may define one of the plan's sizes.
    """
    pending: list[tuple[int, int, list[Range]]] = [(0, 0, [])]
    seen = set()
    while pending:
        place, at, regions = pending.pop()
        if (key := (place, at, *regions)) in seen or at > len(words):
            continue
        seen.add(key)
        if place == len(fixed):
            yield from [regions] * (at == len(words))
        elif fixed[place] == HOLE:
            ends = reversed(list(_statement_ends(words, at)))
            pending += ((place + 1, end, [*regions, (words[at].start(), words[end - 1].end())]) for end in ends)
            kept = (end for end in skippable.get(at, ()) if spell([each[0] for each in words[at:end]]) in original)
            pending += ((place, end, regions) for end in kept if words[end - 1][0] == ";")
        else:
            pending += ((place, end, regions) for end in skippable.get(at, ()))
            pending += [(place + 1, at + 1, regions)] * (at < len(words) and words[at][0] == fixed[place])


def _statement_ends(words: Sequence[Match[str]], start: int) -> Iterator[int]:
    depth = 0
    for index in range(start, len(words)):
        if (depth := depth + _DEPTHS.get(words[index][0], 0)) < 0:
            return
        if not depth and words[index][0] in ";}":
            yield index + 1


def _first_change(fixed: list[str], new: Piece) -> str:
    words = tokens(new.text)
    for start, end, new_start, new_end in differences(fixed, words):
        if HOLE not in fixed[max(start - 1, 0) : end + 1]:
            before, after = fixed[max(start - 4, 0) : end + 4], words[max(new_start - 4, 0) : new_end + 4]
            return f": `{spell(before[:30])}` became `{spell(after[:30])}`"
    return ""


def _check_fit(piece: Piece, region: Range) -> None:
    """The code around a region must mean what it meant."""
    code, (start, end) = piece.file.code, region
    place, statements = f"The new code at line {line_of(piece.file.text, start)}", parse_statements(code, start, end)
    before, rest = code[piece.start : start].rstrip(), tokens(code[end : piece.end])
    is_one = len(statements) == 1 and (statements[0].kind != "if" or rest[:1] != ["else"])
    if not before.endswith((";", "{", "}")) and not is_one:
        raise InputError(f"{place} stands where one statement stood. Put braces around it.")
    if "#" in tokens(piece.file.text[start:end]):
        raise InputError(f"{place} holds a preprocessor directive, so it could build otherwise. Remove that.")
    declared = {each.name for one in statements if one.kind == "simple" for each in read_declaration(one.text)}
    if hidden := declared & identifiers(" ".join(_rest_of_block(rest))):
        raise InputError(f"{place} declares `{min(hidden)}`, which the code after it also names. Choose another name.")
    is_last = set(rest) <= {"}", ";"} and not _is_in_loop(
        parse_statements(code, code.index("{", piece.start), piece.end), start
    )
    if "return" in identifiers(RETURN_ON_ERROR.sub("", _without_lambdas(code[start:end]))) and not is_last:
        raise InputError(f"{place} returns, which would skip the code after it. Use `if` instead.")


def _without_lambdas(code: str) -> str:
    return blank_ranges(code, [(each.end(), closing(code, each.end() - 1)) for each in _LAMBDA.finditer(code)])


def _rest_of_block(words: Sequence[str]) -> Iterator[str]:
    depth = 0
    for word in words:
        if (depth := depth + _DEPTHS.get(word, 0)) < 0:
            return
        yield word


def _is_in_loop(statements: Sequence[Statement], offset: int) -> bool:
    around = next((each for each in statements if each.start < offset < each.end), None)
    return around is not None and (
        around.kind in ("for", "while", "do") or _is_in_loop(around.body + around.otherwise, offset)
    )
