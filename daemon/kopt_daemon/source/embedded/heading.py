"""The comment that opens a view. It tells a view from Python text, and carries the extension's flags."""

import json
from collections.abc import Sequence

_OPENING, _CLOSING = "/* load_inline ", " */"


def is_python(path: str) -> bool:
    return path.lower().endswith(".py")


def heading(flags: Sequence[str]) -> str:
    return _OPENING + json.dumps(list(flags)).replace("*", "\\u002a").replace(":", "\\u003a") + _CLOSING


def is_view(text: str) -> bool:
    return text.startswith(_OPENING)


def flags_of(text: str) -> tuple[str, ...]:
    if not is_view(text):
        return ()
    try:
        return tuple(map(str, json.loads(text[len(_OPENING) : text.index(_CLOSING)])))
    except (ValueError, TypeError):
        return ()
