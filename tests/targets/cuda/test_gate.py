"""One kind of mistake, or of harmless change, to a test. Each runs on the CPU device, and on a GPU if marked."""

import pytest

from benchmarks.harness import EXAMPLES
from kopt_daemon.core.errors import InputError
from kopt_daemon.targets.cuda.runner.client import RunnerClient
from kopt_daemon.targets.cuda.runner.server import RunnerServer

pytestmark = pytest.mark.asyncio(loop_scope="module")


def elementwise(body, top="", element="float"):
    return f"""{top}
__global__ void map(const {element}* x, {element}* y, int n) {{
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n) return;
    {body}
}}
void launch(const {element}* x, {element}* y, int n) {{ map<<<(n + 127) / 128, 128>>>(x, y, n); }}
"""


DOUBLING = elementwise("y[i] = 2.0f * x[i];")
ROW_SUM = """
__global__ void row_sum(const float* x, float* y, int rows, int cols) {
    const float* row = x + (size_t)blockIdx.x * cols;
    float sum = 0.0f;
    for (int c = threadIdx.x; c < cols; c += 32) sum += row[c];
    for (int step = 16; step > 0; step /= 2) sum += __shfl_down_sync(0xffffffffu, sum, step);
    if (threadIdx.x == 0) y[blockIdx.x] = sum;
}
void launch(const float* x, float* y, int rows, int cols) { row_sum<<<rows, 32>>>(x, y, rows, cols); }
"""
NORMALIZE = """
__global__ void normalize(const float* x, float* y, int rows, int cols) {
    int r = blockIdx.x * blockDim.x + threadIdx.x;
    if (r >= rows) return;
    const float* row = x + (size_t)r * cols;
    float mean = 0.0f, squares = 0.0f;
    for (int c = 0; c < cols; ++c) mean += row[c];
    mean /= cols;
    for (int c = 0; c < cols; ++c) squares += (row[c] - mean) * (row[c] - mean);
    float scale = rsqrtf(squares / cols + 1e-5f);
    for (int c = 0; c < cols; ++c) y[(size_t)r * cols + c] = (row[c] - mean) * scale;
}
void launch(const float* x, float* y, int rows, int cols) { normalize<<<(rows + 31) / 32, 32>>>(x, y, rows, cols); }
"""
SMALL = "rows=512,cols=512"


def assert_wrong(outcome, *phrases):
    assert outcome.verdict == "wrong", outcome
    assert outcome.speedup is None
    for phrase in phrases:
        assert phrase in outcome.reason


def assert_right(outcome):
    assert not outcome.rejected, outcome.reason


async def test_reason_names_shape_inputs_buffer_and_element(compare):
    outcome = await compare(DOUBLING, ("2.0f * x[i]", "i == 40 ? x[i] : 2.0f * x[i]"))
    assert_wrong(outcome, "n=4099", "signed inputs", "`y[40]`", "1 of 4099")


@pytest.mark.parametrize(
    ("mistake", "phrase"),
    [
        ("y[i] = 2.0f * fabsf(x[i]);", "signed"),
        ("y[i] = x[i] > -900.0f ? 2.0f * x[i] : 0.0f;", "inputs"),
        ("y[i] = x[i] == 0.0f ? 1.0f : 2.0f * x[i];", "inputs"),
        ("y[i] = x[i] == 2.5f ? 0.0f : 2.0f * x[i];", "coarse"),
        ("y[i] = 2.0f * fmaxf(x[i], -1e6f);", "huge negative"),
        ("y[i] = 2.0f * x[i] + 1e-9f;", "tiny"),
        ("y[i] = 2.0f * x[i % 1048576];", "n="),
        ("y[i] = 2.0f * x[i] + 0.0f * y[i];", "`y[0]`"),
        ("if (x[i] != 0.0f) y[i] = 2.0f * x[i];", "never written"),
        ("y[i] = 2.0f * x[i]; if (i == 0) y[-1] = 0.0f;", ""),
        ("y[i] = 2.0f * x[i]; if (i == 0) y[n] = 0.0f;", ""),
        ("y[i] = 2.0f * x[i]; if (i == 0 && ((const volatile float*)x)[-1] == 7.0f) y[i] = 0.0f;", ""),
        ("y[i] = 2.0f * x[i]; if (i == 0 && ((const volatile float*)x)[n] == 7.0f) y[i] = 0.0f;", ""),
        ("y[i] = 2.0f * x[i]; const_cast<float*>(x)[i] = 0.0f;", "overwrites `x["),
    ],
)
async def test_elementwise_mistake(compare, mistake, phrase):
    assert_wrong(await compare(DOUBLING, ("y[i] = 2.0f * x[i];", mistake)), phrase)


async def test_next_trial_works_after_a_fault(compare):
    assert_wrong(await compare(DOUBLING, ("x[i]", "x[i + 4000000]")))
    assert_right(await compare(DOUBLING, ("2.0f * x[i]", "x[i] + x[i]")))


async def test_unwritten_shared_memory(compare):
    edit = "__shared__ volatile float s[128]; y[i] = 2.0f * x[i] + s[threadIdx.x];"
    assert_wrong(await compare(DOUBLING, ("y[i] = 2.0f * x[i];", edit)))


async def test_huge_sentinels_do_not_excuse_errors_elsewhere(compare):
    original = elementwise("y[i] = x[i] * 0.3f + (i % 2 ? -1e9f : 0.0f);")
    assert_wrong(await compare(original, ("0.3f", "0.3001f")))


async def test_threshold_crossed_in_double_does_not_excuse_errors_elsewhere(compare):
    original = elementwise("y[i] = floorf(x[i] * 1000.3f) * 0.5f - floorf(x[i] * 500.15f) + x[i];")
    assert_wrong(await compare(original, ("+ x[i];", "+ x[i] + (i > 2000000 ? 0.01f : 0.0f);")))


async def test_integers_match_exactly(compare):
    original = elementwise("y[i] = x[i] / 4;", element="int")
    assert_wrong(await compare(original, ("x[i] / 4", "x[i] >> 2")), "`y[")
    assert_wrong(await compare("// kopt: tolerance rtol=0.5, atol=0" + original, ("x[i] / 4", "x[i] >> 2")))
    assert_right(await compare("// kopt: tolerance rtol=0, atol=1" + original, ("x[i] / 4", "x[i] >> 2")))


async def test_serial_sum_may_replace_a_tree(compare):
    edits = [("c = threadIdx.x; c < cols; c += 32", "c = 0; c < cols; ++c"), ("step = 16", "step = 0")]
    assert_right(await compare(ROW_SUM, *edits, ("<<<rows, 32>>>", "<<<rows, 1>>>"), shapes=SMALL))


async def test_rows_on_the_grids_y_axis_run_out(compare):
    edits = [("blockIdx.x", "blockIdx.y"), ("<<<rows, 32>>>", "<<<dim3(1, rows), 32>>>")]
    assert_wrong(await compare(ROW_SUM, *edits, shapes=SMALL), "65535")


async def test_index_overflow_is_traced_where_the_original_has_none(compare):
    narrow = ("(size_t)r * cols", "r * cols")
    assert_wrong(await compare(NORMALIZE, narrow, shapes=SMALL), "overflows its type")
    assert_right(await compare(NORMALIZE.replace(*narrow), ("r * cols", "cols * r"), shapes=SMALL))


@pytest.mark.gpu
async def test_index_that_stops_short_is_found_by_running(compare, executor):
    if not executor.facts.is_gpu:
        pytest.skip("3 GiB is too much for the CPU device")
    original = (EXAMPLES / "histogram.cu").read_text()
    assert_wrong(await compare(original, ("size_t i", "int i")), "n=3221225472")


async def test_assumption_narrows_the_shapes(compare):
    edit = ("c < cols; c += 32", "c < cols / 32 * 32; c += 32")
    assert_wrong(await compare(ROW_SUM, edit, shapes=SMALL))
    assert_right(await compare("// kopt: assume cols % 32 == 0" + ROW_SUM, edit, shapes=SMALL))


async def test_reciprocal_passes_where_the_problem_amplifies_rounding(compare):
    assert_right(await compare(NORMALIZE, ("mean /= cols", "mean *= 1.0f / cols"), shapes=SMALL))


async def test_edge_of_the_domain_does_not_reject_a_right_edit(compare):
    original = elementwise("y[i] = 1.0f / (sqrtf(0.45f * x[i] + 0.55f * x[n - 1 - i]) + 1e-5f);")
    edit = ("0.45f * x[i] + 0.55f * x[n - 1 - i]", "fmaf(0.55f, x[n - 1 - i], 0.45f * x[i])")
    assert_right(await compare(original, edit, shapes="n=8192"))
    assert_wrong(await compare(original, ("sqrtf(", "sqrtf(0.001f + "), shapes="n=8192"))


async def test_one_pass_variance_fails_far_from_zero(compare):
    edit = ("(row[c] - mean) * (row[c] - mean)", "row[c] * row[c] - mean * mean")
    assert_wrong(await compare(NORMALIZE, edit, shapes=SMALL))


async def test_stated_tolerance_replaces_the_derived_one(compare):
    edit = ("2.0f", "2.001f")
    assert_wrong(await compare(DOUBLING, edit))
    assert_right(await compare("// kopt: tolerance rtol=1e-2, atol=0" + DOUBLING, edit))


async def test_without_promotion_the_report_says_so(compare):
    original = elementwise("y[i] = __uint_as_float(((const unsigned*)x)[i] & 0x7fffffffu) * 0.3f;")
    outcome = await compare(original, ("* 0.3f", "* 3.0f / 10.0f"))
    assert_right(outcome)
    assert "own variation" in outcome.checks[0].detail
    assert_wrong(await compare(original, ("0.3f", "0.3001f")))


async def test_cases_where_the_original_fails_do_not_count(compare):
    original = elementwise("if (x[i] > 900.0f) __trap();\n    y[i] = x[i];")
    outcome = await compare(original, ("if (x[i] > 900.0f) __trap();", ""), ("= x[i]", "= fminf(x[i], 900.0f)"))
    assert_right(outcome)
    assert "left out" in outcome.checks[0].detail


@pytest.mark.parametrize(
    ("body", "message"), [("if (x[i] == 123456.0f) y[i] = 1.0f;", "writes nothing"), ("y[i] = 0.0f * x[i];", "zeros")]
)
async def test_original_that_proves_nothing_is_refused(compare, body, message):
    with pytest.raises(InputError, match=message):
        await compare(elementwise(body, "// kopt: arg x[n]; y[n]"), ("128", "256"), ("127", "255"), shapes="n=4096")


async def test_empty_mask_is_tried(compare):
    original = (EXAMPLES / "attention.cu").read_text()
    assert_wrong(await compare(original, ("total > 0.0f ? acc[d] / total : 0.0f", "acc[d] / total")), "nan")


OPTIONS = """
__global__ void act(const float* x, const float* bias, float* y, float floor, int n, int mode, int shift) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n) return;
    float v = x[((i - shift) % n + n) % n] + (bias ? bias[i] : 0.0f);
    if (!isfinite(v)) v = 7.0f;
    if (mode == 0) v = v > floor ? 3.0f * v : -1.0f;
    if (mode == 11) v = v > 20.0f ? v : log1pf(expf(v));
    y[i] = v;
}
void launch(const float* x, const float* bias, float* y, float floor, int n, int mode, int shift) {
    act<<<(n + 127) / 128, 128>>>(x, bias, y, floor, n, mode, shift);
}
"""


@pytest.mark.parametrize(
    ("old", "new", "phrase"),
    [
        ("mode == 0", "mode == -5", "mode=0"),
        ("v > 20.0f ? v : ", "", "mode=11"),
        ("((i - shift) % n + n) % n", "i >= shift % n ? i - shift % n : i - shift % n + n", "shift=-"),
        ("(bias ? bias[i] : 0.0f)", "bias[i]", "bias=0"),
        ("if (!isfinite(v)) v = 7.0f;", "", "non-finite"),
    ],
)
async def test_special_inputs_that_the_original_handles(compare, old, new, phrase):
    assert_wrong(await compare(OPTIONS, (old, new)), phrase)


async def test_special_inputs_do_not_reject_a_right_edit(compare):
    assert_right(await compare(OPTIONS, ("3.0f * v", "v + v + v")))


@pytest.mark.parametrize("test", ["id == -100", "id < 0", "id >= 500000"])
async def test_padding_indices_are_tried(compare, test):
    original = f"""
__global__ void gather(const float* table, const int* ids, float* y, int n) {{
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n) return;
    int id = ids[i];
    y[i] = {test} ? 0.0f : table[id];
}}
void launch(const float* t, const int* ids, float* y, int n) {{ gather<<<(n + 127) / 128, 128>>>(t, ids, y, n); }}
"""
    assert_wrong(await compare(original, (f"{test} ? 0.0f : ", "")), "ids padded")


async def test_every_instance_is_verified(compare):
    original = """
template <int Step>
__global__ void add(const float* x, float* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = x[i] + Step;
}
void one(const float* x, float* y, int n) { add<1><<<(n + 127) / 128, 128>>>(x, y, n); }
void two(const float* x, float* y, int n) { add<2><<<(n + 127) / 128, 128>>>(x, y, n); }
"""
    assert_wrong(await compare(original, ("+ Step", "+ Step * Step")), "add<2>")
    # No comparison names this size, so only the shape that is given can show it.
    at_one_size = "+ Step", "+ Step + (Step - 1) * ((n * 2654435761u ^ 54321u * 2654435761u) - 1ull >> 63)"
    assert_wrong(await compare(original, at_one_size, shapes="n=54321"), "add<2>", "n=54321")


async def test_reference_is_the_truth(compare, tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "truth.py").write_text("def total(x, rows, cols):\n    return x.reshape(rows, cols).sum(1)\n")
    original = "// kopt: reference truth.py:total" + ROW_SUM
    outcome = await compare(original, ("= sum;\n}", "= sum + 0.0f;\n}"), shapes=SMALL)
    assert_right(outcome)
    assert "the reference total" in outcome.checks[0].detail
    assert_wrong(await compare(original, ("= sum;\n}", "= sum * 1.001f;\n}"), shapes=SMALL))
    (tmp_path / "truth.py").write_text("def total(x, rows, cols):\n    return x.reshape(rows, cols).mean(1)\n")
    with pytest.raises(InputError, match="disagrees"):
        await compare(original, ("= sum;\n}", "= sum + 0.0f;\n}"), shapes=SMALL)


@pytest.mark.parametrize("is_shared", [False, True])
async def test_a_candidate_gets_longer_while_another_process_has_the_card(executor, compare, monkeypatch, is_shared):
    if not executor.facts.is_gpu:
        pytest.skip("the CPU device has deadlines of its own")
    call, deadlines = RunnerClient.call, []

    async def noting(runner, seconds, method, *arguments):
        deadlines.extend([seconds] * (method is RunnerServer.run_candidate))
        answer = await call(runner, seconds, method, *arguments)
        return is_shared if method is RunnerServer.is_shared else answer

    monkeypatch.setattr(RunnerClient, "call", noting)
    assert not (await compare(elementwise("y[i] = x[i] * 2.0f;"), shapes="n=1000")).rejected
    assert (deadlines[0] >= 20) == is_shared
