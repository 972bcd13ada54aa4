"""Which other builds an edit bears on, and what each is compiled for."""

import pytest

from kopt_daemon.core.source import Project, Source
from kopt_daemon.source.declarations.kernels import find_kernels
from kopt_daemon.targets.cuda.candidate import prepare_candidate
from kopt_daemon.targets.cuda.coverage.variants import build_variants, prepare_variants
from kopt_daemon.workload.prepare import prepare

STORE = "y[blockIdx.x] = 1;"
FILL = f"__global__ void fill(int* y) {{\n{STORE}\n}}\nvoid launch(int* y, int n) {{ fill<<<n, 1>>>(y); }}\n"
FENCE = 'asm volatile("wgmma.fence.sync.aligned;");'
HOPPER = f"#ifdef __CUDA_ARCH_FEAT_SM90_ALL\n{FENCE}\n#else\n__threadfence();\n#endif\n{STORE}"


def pair(text, store, *flags):
    source, project = Source(path="/project/fill.cu", text=text), Project(flags=flags)
    original = prepare(source, find_kernels(source, project)[0], project, "sm_90")
    return original, prepare_candidate(original, text.replace(STORE, store))


@pytest.mark.parametrize(
    "flags", [(), ("-gencode=arch=compute_90a,code=sm_90a", "-gencode=arch=compute_90,code=sm_90")]
)
def test_both_sides_of_a_test_for_sm_90a_are_built_to_be_run(flags):
    original, candidate = pair(FILL, HOPPER, *flags)
    (variant,) = prepare_variants(original, candidate)
    own, other = (each.builds[0].binary.ptx for each in (candidate, variant.pair[1]))
    assert "wgmma" in own and "membar" not in own
    assert "membar" in other and "wgmma" not in other


def test_a_branch_for_sm_90a_is_refused_where_the_project_never_builds_it():
    assert prepare_variants(*pair(FILL, HOPPER, "-arch=sm_90")).verdict == "invalid"


@pytest.mark.parametrize(("other", "must_run"), [("WIDTH", False), ("32", True), ("WIDTH + 1", True)])
def test_a_line_that_differs_only_by_a_made_up_size_need_not_run_with_it(other, must_run):
    sized = f"#ifdef WIDTH\n#define TILE {other}\n#else\n#define TILE 16\n#endif\n{FILL}"
    (variant,) = build_variants(*pair(sized, "y[blockIdx.x] = TILE / TILE;"))
    assert bool(variant.changed) == must_run


@pytest.mark.parametrize(("usual", "tried"), [(16, "-DWIDTH=8"), (3, "-DWIDTH=6"), (0, "-DWIDTH=1")])
def test_a_size_that_a_flag_may_give_is_tried_near_the_usual_one(usual, tried):
    sized = f"#ifdef WIDTH\n#define TILE WIDTH\n#else\n#define TILE {usual}\n#endif\n{FILL}"
    assert [each.name for each in build_variants(*pair(sized, "y[blockIdx.x] = TILE >= 0;"))] == [tried]


def test_a_build_that_leaves_the_kernel_out_is_no_obstacle():
    variants = prepare_variants(*pair(f"#ifndef PORTABLE\n{FILL}#endif\n", "y[blockIdx.x] = 2 - 1;"))
    assert [each for each in variants if each.changed] == []
