"""The small program in `project`, with other statements in its loop."""

from pathlib import Path

from kopt_daemon.core.source import Project
from kopt_daemon.program.fusion.neighbours import find_rows
from kopt_daemon.program.fusion.stand_in import StandIn
from kopt_daemon.source.declarations.kernels import find_kernels
from kopt_daemon.source.text.files import read_source

PROJECT = Path(__file__).with_name("project")
TWICE = "twice<<<blocks, 256>>>(in, middle, n);"
PLUS_ONE = "plus_one<<<blocks, 256>>>(middle, out, n);"
PAIRS = "pairs<<<(n + 127) / 128, 128>>>(middle, out, n);"
SYNC = "cudaDeviceSynchronize();"


def write_program(folder, *statements, edits=()):
    text = (PROJECT / "main.cu").read_text()
    for old, new in ((f"{TWICE}\n        {PLUS_ONE}", "\n        ".join(statements or (TWICE, PLUS_ONE))), *edits):
        assert old in text
        text = text.replace(old, new, 1)
    (folder / "main.cu").write_text(text)


def rows_of(folder, *statements, edits=()):
    write_program(folder, *statements, edits=edits)
    source, project = read_source(folder / "main.cu"), Project(root=str(folder))
    return list(find_rows(source, find_kernels(source, project), project))


def stand_in_of(folder, *statements, edits=()):
    (row,) = rows_of(folder, *statements, edits=edits)
    return StandIn([row], row.kernels[0])
