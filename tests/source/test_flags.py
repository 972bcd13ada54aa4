import json

import pytest

from kopt_daemon.model.errors import InputError
from kopt_daemon.model.source import Project
from kopt_daemon.source.flags import Flags, flags_for


def flags(root, entry, settings=(), file="src/a.cu", encoding="utf-8"):
    (root / "build").mkdir(exist_ok=True)
    database = [{"directory": str(root / "build"), "file": "../src/a.cu", **entry}]
    (root / "build/compile_commands.json").write_text(json.dumps(database), encoding=encoding)
    return flags_for(str(root / file), Project(root=str(root), flags=settings))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("file", ["src/a.cu", "src/kernels/b.cuh"])
def test_only_allowed_flags_pass(tmp_path, encoding, file):
    command = (
        'nvcc -DA=1 -D B -DC -UC "-I../my inc" -isystem=/opt/x --use_fast_math -std=c++20 -maxrregcount 64 '
        "-ccbin /bin/other -Xcompiler -DHOST,-fplugin=x.so --run -O3 -c ../src/a.cu"
    )
    assert flags(tmp_path, {"command": command}, file=file, encoding=encoding) == Flags(
        defines=("A=1", "B"),
        include_folders=(str(tmp_path / "my inc"), "/opt/x"),
        options=("--use_fast_math", "--std=c++20", "--maxrregcount=64"),
    )


def test_the_database_wins_over_settings(tmp_path):
    assert flags(tmp_path, {"arguments": ["nvcc", "-DA=1"]}, ("-DA=2 -DB=3",)).defines == ("A=1", "B=3")


def test_cmakes_response_files_are_read(tmp_path):
    (tmp_path / "includes.rsp").write_text("-I/opt/y\n")
    assert flags(tmp_path, {"command": "nvcc --options-file ../includes.rsp"}).include_folders == ("/opt/y",)


@pytest.mark.parametrize("entry", [{}, {"command": 5}])
def test_a_broken_database_is_named(tmp_path, entry):
    with pytest.raises(InputError, match=r"compile_commands\.json is not a compilation database"):
        flags(tmp_path, entry)


@pytest.mark.parametrize(
    ("written", "defines"),
    [
        ("-O3\xa0-DA=1\xa0-D\xa0B", ("A=1", "B")),
        ("'-DA=x\xa0y'", ("A=x\xa0y",)),
        ("-DA=1,B=2 -DC,D", ("A=1", "B=2", "C", "D")),
        ("-DA -DB -DC -UA,B", ("C",)),
        (r"'-DA=1\,B=2' '-DF(x,y)=x' -DT=int,float", ("A=1,B=2", "F(x,y)=x", "T=int,float")),
        ("""'-DA="x,y=1"'""", ('A="x,y=1"',)),
    ],
)
def test_every_definition_in_a_command_is_found(tmp_path, written, defines):
    assert flags(tmp_path, {"command": f"nvcc {written} -c a.cu"}).defines == defines
