"""The builder's process: a recipe on each line of stdin, and a `Build` on each line of stdout."""

import json
import sys
from pathlib import Path


def serve(cache: Path) -> None:
    # Nothing more is loaded until a recipe comes, since most candidates build no extension.
    for line in sys.stdin.buffer:
        print(json.dumps(_answer(line, cache)), flush=True)


def _answer(line: bytes, cache: Path) -> dict[str, object]:
    import asyncio
    from dataclasses import asdict

    from pydantic import TypeAdapter

    from kopt_daemon.model.errors import KoptError
    from kopt_daemon.runner.extension.building import build
    from kopt_daemon.runner.extension.recipe import Build, Recipe, UnsureError

    try:
        return asdict(asyncio.run(build(TypeAdapter(Recipe).validate_json(line), cache)))
    except (UnsureError, KoptError, OSError, ValueError) as error:
        return asdict(Build("whole", message=str(error) or "a compiler did not finish in time"))


if __name__ == "__main__":
    serve(Path(sys.argv[1]))
