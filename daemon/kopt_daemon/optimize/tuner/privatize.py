"""Gives each block its own copy of a small array that the kernel only adds to."""

import re

from kopt_daemon.optimize.tuner.body import mentions
from kopt_daemon.optimize.tuner.draft import Draft
from kopt_daemon.optimize.tuner.guards import without_early_return

_MOST_BINS = 4096


def privatize_atomics(draft: Draft, _value: str) -> Draft | None:
    # A thread that returns early would miss the barriers, and its share of the copying.
    draft = without_early_return(draft)
    body = draft.body
    if not body.statements or body.find("return_statement") or re.search(r"threadIdx\.[yz]", draft.kernel):
        return None
    work = body.excerpt(body.block.start_byte + 1, body.end)
    effects = [body.of(statement) for statement in body.find("expression_statement")]
    for bins, count in draft.bins.items():
        adds = [text for text in effects if re.match(rf"atomicAdd\s*\(\s*(&\s*{bins}\s*\[|{bins}\s*[+,])", text)]
        kind = body.pointee(bins)
        if kind and count <= _MOST_BINS and 0 < len(adds) == mentions(work, bins):
            copy = draft.local_name(f"block_{bins}")
            work = re.sub(rf"\b{bins}\b", copy, work)
            text = body.render(
                "privatize", bins=bins, kind=kind, copy=copy, count=count, bin=draft.local_name("bin"), work=work
            )
            return draft.edited((body.block.start_byte + 1, body.end, f"\n{body.indent}{text}"))
    return None
