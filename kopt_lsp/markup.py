"""Keeps text from source, compilers and models as text: no links, images or HTML."""

import re

CODE_SPAN = re.compile(r"(`[^`]+`)")
SPECIAL = re.compile(r"[\\`*\[\]<>|~&#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.", re.IGNORECASE)


def literal(text: str) -> str:
    """Markdown that shows exactly this text, on one line."""
    return SPECIAL.sub(r"\\\g<0>", " ".join(text.split()))


def prose(text: str) -> str:
    """As `literal`, but what stands between backticks shows as code."""
    # Two spans in a row would read as one double backtick, which ends code where this function does not.
    pieces = CODE_SPAN.split(" ".join(text.replace("``", "` `").split()))
    return "".join(piece if number % 2 else SPECIAL.sub(r"\\\g<0>", piece) for number, piece in enumerate(pieces))


def unlinked(text: str) -> str:
    """For notifications and progress, where VS Code turns `[a](command:b)` into a link."""
    return text.replace("](", "] (")


def plain_text(markdown: str) -> str:
    """For a client that shows no Markdown: takes out what this server's hovers put in."""
    return re.sub(r"(?m)^```\w*\n?|(`[^`\n]+`)|\\(.)|\*\*", lambda found: found[1] or found[2] or "", markdown)
