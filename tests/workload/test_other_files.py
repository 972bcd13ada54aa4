"""A launch follows what the files around it give: an includer's names, and a caller's geometry."""

import pytest

from kopt_daemon.toolchain.nvcc import compile_with_nvcc
from kopt_daemon.toolchain.process import find_tool
from kopt_daemon.workload.binding import bind
from tests.workload.planned import FILL, built, prepared

RUN = "void run(float* x, int n) {{ fill<<<(n + 63) / 64, {}>>>(x, n); }}\n"


@pytest.mark.parametrize(
    ("above", "included"),
    [
        ("int threads = 64;", FILL + RUN.format("threads")),
        (
            "int count;",
            FILL + RUN.format(64).replace(", int n)", ")").replace("(n +", "(count +").replace("n);", "count);"),
        ),
        (
            "#define ONE 1\n#define FAST",
            f"#ifdef FAST\nint fast;\n#endif{FILL.replace('= 1;', '= ONE;')}{RUN.format(64)}",
        ),
    ],
    ids=["a setting", "a size", "a macro beside one that changes the active code"],
)
def test_an_included_file_sees_its_includers_names(tmp_path, above, included):
    (tmp_path / "main.cu").write_text(f'{above}\n#include "kernel.cu"\n')
    (tmp_path / "kernel.cu").write_text(included)
    geometry = bind(built(included, tmp_path), {"n": 1000}).geometry
    assert (geometry.grid[0], geometry.block[0]) == (16, 64)


def test_a_caller_in_another_file_gives_the_geometry(tmp_path):
    launcher = FILL + "void run(float* x, int n, dim3 grid, dim3 block) { fill<<<grid, block>>>(x, n); }"
    for threads in (64, 500):
        (tmp_path / "use.cpp").write_text(
            f"#define T {threads}\nvoid use(float* x, int m) {{ dim3 g((m + T - 1) / T); run(x, m, g, T); }}"
        )
        geometry = bind(built(launcher, tmp_path), {"n": 1000}).geometry
        assert (geometry.grid[0], geometry.block[0]) == (-(-1000 // threads), threads)
    with_struct = launcher.replace("int n, dim3 grid", "int2 size, dim3 grid").replace("(x, n); }", "(x, size.x); }")
    assert "depends on `grid`" in prepared(with_struct, tmp_path).reason


@pytest.mark.parametrize("is_prototype", [False, True])
def test_a_header_launches_with_a_function_that_only_its_includer_declares(tmp_path, is_prototype):
    definition = "int blocks_for(int n) { return n / 64 + 3; }\n"
    (tmp_path / "run.h").write_text(
        '#include "kernel.cu"\nvoid run(float* x, int n) { fill<<<blocks_for(n), 64>>>(x, n); }'
    )
    (tmp_path / "main.cu").write_text(
        ("int blocks_for(int n);\n" if is_prototype else definition) + '#include "run.h"\n'
    )
    (tmp_path / "sizes.cpp").write_text(definition * is_prototype)
    (tmp_path / "kernel.cu").write_text(FILL)
    assert bind(built(FILL, tmp_path), {"n": 640}).geometry.grid[0] == 13


def test_a_grid_function_of_another_file_is_device_code_for_nvcc_too(tmp_path, monkeypatch):
    if not find_tool("nvcc"):
        pytest.skip("needs nvcc")
    monkeypatch.setattr("kopt_daemon.workload.planning.compile_program", compile_with_nvcc)
    (tmp_path / "sizes.cpp").write_text("int blocks_for(int n) { return n / 64 + 3; }\n")
    text = FILL + "int blocks_for(int n);\nvoid run(float* x, int n) { fill<<<blocks_for(n), 64>>>(x, n); }"
    (tmp_path / "kernel.cu").write_text(text)
    assert bind(built(text, tmp_path), {"n": 640}).geometry.grid[0] == 13
