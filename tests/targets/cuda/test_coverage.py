"""A verdict rests on what ran: steering reaches rare paths, and changed code that no case reaches is `unverified`."""

import json

import pytest

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.usefixtures("short_gate")]

STORE = "if (i < n) y[i] = x[i] * 2.0f;"
TWICE = f"""
#include <cassert>
__global__ void twice(const float* x, float* y, int n) {{
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    {STORE}
}}
void launch(const float* x, float* y, int n) {{ twice<<<(n + 255) / 256, 256>>>(x, y, n); }}
"""
ROWS = """
__global__ void scale_rows(const float* x, float* y, float gain, int rows, int cols) {
    size_t row = blockIdx.x;
    for (int c = threadIdx.x; c < cols; c += blockDim.x) y[row * cols + c] = x[row * cols + c] * gain;
}
void launch(const float* x, float* y, float gain, int rows, int cols) {
    scale_rows<<<rows, 64>>>(x, y, gain, rows, cols);
}
"""
WORDS = """
__global__ void mix(const unsigned* x, unsigned* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n) return;
    unsigned word = x[i];
    y[i] = word * 3u;
}
void launch(const unsigned* x, unsigned* y, int n) { mix<<<(n + 255) / 256, 256>>>(x, y, n); }
"""
UNREACHABLE = "(word * word ^ word >> 7) * 2654435761u == 0x1badd00du"


def line_of(text, words):
    return text[: text.index(words)].count("\n") + 1


@pytest.mark.parametrize(
    ("original", "old", "new"),
    [
        (TWICE, "* 2.0f", "* (n == 12345 ? 3.0f : 2.0f)"),
        (TWICE, "* 2.0f", "* (fabsf(x[i] - 7.25f) < 1e-4f ? 3.0f : 2.0f)"),
        (TWICE, "if (i < n)", "if (i < n && x[i] != 123.456f)"),
        (ROWS, "* gain", "* gain * (rows == 96 && cols == 320 ? 0.5f : 1.0f)"),
        (ROWS, "* gain", "* (gain > 1000.0f && gain < 1001.0f ? 1000.0f : gain)"),
        (ROWS, "* gain", "* gain * (rows % 7 == 4 && cols % 1024 == 768 && rows > 100 ? 0.5f : 1.0f)"),
        (WORDS, "y[i] = word * 3u;", "y[i] = word >> 8 == 0xC0FFEE ? 0 : word * 3u;"),
    ],
    ids=["one size", "narrow band", "skipped value", "one shape", "scalar band", "three conditions", "tagged word"],
)
async def test_a_mistake_on_a_rare_path_is_reached(compare, original, old, new):
    assert (await compare(original, (old, new))).verdict == "wrong"


async def test_dropping_the_originals_rare_path_is_wrong(compare):
    special = "    if (word == 0xDEADBEEFu) word = 1;\n"
    outcome = await compare(WORDS.replace("    y[i] =", special + "    y[i] ="), (special, ""))
    assert outcome.verdict == "wrong"


async def test_a_right_rare_path_is_verified(compare):
    outcome = await compare(TWICE, (STORE, f"if (n == 12345) {{ if (i < n) y[i] = x[i] + x[i]; }} else {STORE}"))
    assert not outcome.rejected, outcome.reason
    assert outcome.coverage.lines == outcome.coverage.reached == 1


async def test_new_code_that_never_ran_is_unverified(compare):
    edit = ("y[i] = word * 3u;", f"y[i] = word * 3u;\n    if ({UNREACHABLE})\n        y[i] = 5;")
    outcome = await compare(WORDS, edit)
    line = line_of(WORDS.replace(*edit), "y[i] = 5")
    assert (outcome.verdict, outcome.rejected, outcome.speedup) == ("unverified", True, None)
    assert line in [each.line for each in outcome.coverage.missed]
    assert f"kernel.cu:{line}" in outcome.reason


async def test_code_that_never_ran_may_stay_but_not_go(compare):
    special = f"    if ({UNREACHABLE}) word = 1;\n"
    original = WORDS.replace("    y[i] =", special + "    y[i] =")
    assert not (await compare(original, ("word * 3u", "word + 2u * word"))).rejected
    dropped = await compare(original, (special, ""))
    assert dropped.verdict == "unverified" and all(each.of_original for each in dropped.coverage.missed)
    assert [each.line for each in dropped.coverage.missed] == [line_of(original, "word = 1")]


async def test_code_that_cannot_run_does_not_count(compare):
    dead = """size_t row = blockIdx.x;
    if (row >= rows) return;
    if (blockDim.x > 512) gain = 0;
    if (threadIdx.x >= 64) gain = 1;
    if constexpr (sizeof(*x) == 2) gain = 2;
    if ((size_t)x % 4) gain = 3;
#if 0
    gain = 4;
#endif"""
    outcome = await compare(ROWS, ("size_t row = blockIdx.x;", dead))
    assert not outcome.rejected, outcome.reason


@pytest.mark.parametrize(
    ("new", "variant"),
    [
        (f"\n#if __CUDA_ARCH__ >= 800\n{STORE}\n#else\nif (i < n) y[i] = 0;\n#endif\n", "sm_75"),
        (f"{STORE}\n#if defined(FAST) && LEVEL > 2\nif (i < n) y[i] = 0;\n#endif\n", "-DFAST=1"),
        ("if (i < n) assert((y[i] = x[i] * 2.0f, true));", "-DNDEBUG"),
    ],
    ids=["architecture", "macros", "assert"],
)
async def test_a_mistake_in_another_build_variant_is_wrong(compare, new, variant):
    outcome = await compare(TWICE, (STORE, new))
    assert outcome.verdict == "wrong"
    assert variant in outcome.reason


async def test_given_shapes_are_verified_in_each_build_variant(compare):
    at_one_size = "if (i < n) y[i] += (n * 2654435761u ^ 54321u * 2654435761u) - 1ull >> 63;"
    outcome = await compare(TWICE, (STORE, f"{STORE}\n#ifdef FAST\n{at_one_size}\n#endif\n"), shapes="n=54321")
    assert outcome.verdict == "wrong"
    assert "-DFAST=1: At n=54321" in outcome.reason


async def test_the_originals_build_variants_must_be_kept(compare):
    biased = "\n#ifdef WITH_BIAS\n    if (i < n) y[i] += 1.0f;\n#endif\n"
    original = TWICE.replace(STORE, STORE + biased)
    assert (await compare(original, (biased, ""))).verdict == "wrong"
    kept = await compare(original, ("x[i] * 2.0f", "x[i] + x[i]"))
    assert kept.coverage.variants == ("default", "-DWITH_BIAS=1")
    assert not kept.rejected


async def test_the_projects_architectures_decide(compare, tmp_path):
    command = "nvcc -gencode arch=compute_75,code=sm_75 -gencode arch=compute_100,code=sm_100 -c kernel.cu"
    database = [{"directory": str(tmp_path), "command": command, "file": "kernel.cu"}]
    (tmp_path / "compile_commands.json").write_text(json.dumps(database))
    too_new = await compare(TWICE, (STORE, f"i += __reduce_max_sync(~0u, 0);\n{STORE}"))
    assert too_new.verdict == "invalid"
    assert "sm_75" in too_new.reason
    assembly = 'asm volatile("{ .reg .b64 t; mov.b64 t, 0; add.f32x2 t, t, t; }");'
    cannot_run = await compare(TWICE, (STORE, f"{STORE}\n#if __CUDA_ARCH__ >= 1000\n{assembly}\n#endif\n"))
    assert cannot_run.verdict == "unverified"
    assert "sm_100" in cannot_run.reason
