"""Every template instance that a project makes gets a build, or is listed as unplanned."""

import pytest

from kopt_daemon.workload import route_builds
from tests.workload.planned import prepared

KERNEL = """
template <typename T, int STEP = 1> __global__ void fill(T* x, int n) { if (threadIdx.x < n) x[threadIdx.x] = STEP; }
"""
RUN = "template <typename T> void run(T* x, int n) { fill<T><<<1, n>>>(x, n); }\n"
INT = "void f(int* x, int n) { fill<int><<<1, n>>>(x, n); }\n"


def instances(result):
    return [build.instance for build in result.builds]


@pytest.mark.parametrize(
    ("host", "expected"),
    [
        (RUN + "template void run(short*, int);\nvoid f(int* x, int n) { run(x, n); }", ["int", "short"]),
        (RUN + "template void run(unsigned char* x, int n);", ["unsigned char"]),
        (RUN + "#define MAKE(T) template void run<T>(T*, int);\nMAKE(short)\nMAKE(double)", ["short", "double"]),
        (INT + "template __global__ void fill(double*, int);\ntemplate __global__ void fill<int>(int*, int);",
         ["int", "double"]),
        ("template <class T> struct Op { void go(T* x, int n) { fill<T><<<1, n>>>(x, n); } };\n"
         "template struct Op<short>;\ntemplate struct Op<double>;", ["short", "double"]),
    ],
    ids=["deduced", "named parameters", "macro", "kernel", "class"],
)  # fmt: skip
def test_explicit_instantiations_are_built(host, expected):
    result = prepared(KERNEL + host)
    assert (instances(result), result.unplanned) == ([f"fill<{each}>" for each in expected], ())


def test_other_files_instantiate_the_launcher_of_a_header(tmp_path):
    (tmp_path / "fill.cuh").write_text(KERNEL + RUN)
    (tmp_path / "a.cu").write_text('#include "fill.cuh"\nvoid a(short* x) { run(x, 5); }')
    (tmp_path / "b.cu").write_text('#include "fill.cuh"\ntemplate void run<double>(double*, int);')
    assert instances(prepared(KERNEL + RUN, tmp_path, "fill.cuh")) == ["fill<short>", "fill<double>"]


def test_an_instance_that_no_launch_fits_is_listed():
    result = prepared(KERNEL + INT + "template __global__ void fill<int, 4>(int*, int);")
    assert (instances(result), [each.instance for each in result.unplanned]) == (["fill<int>"], ["fill<int, 4>"])


def test_instances_past_the_cap_are_listed(monkeypatch):
    monkeypatch.setattr(route_builds, "MAX_INSTANCES", 7)
    launches = "".join(f"fill<int, {step}><<<1, n>>>(x, n);" for step in range(9))
    result = prepared(f"{KERNEL}void f(int* x, int n) {{ {launches} }}")
    assert len(result.builds) == 7
    assert [each.instance for each in result.unplanned] == ["fill<int, 7>", "fill<int, 8>"]
