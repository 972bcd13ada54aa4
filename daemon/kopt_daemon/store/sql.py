"""Reads the SQL files beside this one, and spells times for them."""

import re
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

_FOLDER = Path(__file__).parent


@cache
def queries() -> dict[str, str]:
    """Every statement in `queries/*.sql`, by the `-- name:` line above it."""
    named: dict[str, str] = {}
    for path in sorted(_FOLDER.glob("queries/*.sql")):
        _, *parts = re.split(r"^-- name: (\w+)\n", path.read_text("utf-8"), flags=re.MULTILINE)
        named.update(zip(parts[::2], (statement.strip() for statement in parts[1::2]), strict=True))
    return named


def migrations() -> list[list[str]]:
    """Each migration's statements, in order. A store's version is the number of migrations applied to it."""
    scripts = (path.read_text("utf-8") for path in sorted(_FOLDER.glob("migrations/*.sql")))
    return [[part for part in re.split(r"(?<=;)\n(?=\S|\n)", script) if part.strip()] for script in scripts]


def moment(time: datetime) -> str:
    """Text that sorts as the times do."""
    return time.astimezone(UTC).isoformat(timespec="microseconds")
