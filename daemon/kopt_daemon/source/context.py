"""What a header can take for granted: the text above its `#include` in a file that includes it."""

import re
from pathlib import Path

from kopt_daemon.model.errors import InputError
from kopt_daemon.model.source import Project, Source
from kopt_daemon.source.files import read_text
from kopt_daemon.source.unit import Unit, load_unit


def unit_in_context(source: Source, project: Project) -> Unit:
    """A header's unit after its includer's opening lines; any other file's as it is."""
    alone = load_unit(source, project)
    header = Path(source.path).resolve()
    for path in () if header.suffix == ".cu" else _neighbours(header):
        try:
            opening = _text_above_include(path, header, project)
        except InputError:
            continue
        if opening is not None:
            unit = load_unit(source, project, Source(path=str(path), text=opening))
            # The includer's macros must not change which of the header's own code is active.
            return unit if unit.main.code == alone.main.code else alone
    return alone


def _neighbours(header: Path) -> list[Path]:
    folders = [header.parent, header.parent.parent, header.parent.parent / "src"]
    return [path for folder in folders for suffix in ("cu", "cuh") for path in sorted(folder.glob(f"*.{suffix}"))]


def _text_above_include(path: Path, header: Path, project: Project) -> str | None:
    text = read_text(path)
    if path == header or not re.search(rf"include.*{re.escape(header.name)}", text):
        return None
    includes = load_unit(Source(path=str(path), text=text), project).main.includes
    return next(
        (text[: each.directive.start] for each in includes if each.file and Path(each.file.path) == header), None
    )
