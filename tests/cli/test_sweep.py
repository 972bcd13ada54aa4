"""`kopt sweep`, on the CPU device."""

KERNEL = """\
#define BLOCK 64
#define COVERED 1
#define SPARE 1
__global__ void twice(const int* x, int* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n && i % COVERED == 0) y[i] = 2 * x[i];
}
void run(const int* x, int* y, int n) { twice<<<(n + BLOCK - 1) / BLOCK, BLOCK>>>(x, y, n); }
"""


def test_every_combination_gets_a_row_with_its_fate(kopt):
    file = kopt.write("twice.cu", KERNEL)
    run = kopt.json("sweep", file, "--device", "cpu", "--set", "BLOCK=64,2048", "--set", "COVERED=1,2,nine")
    rows = {tuple(row["params"].values()): row for row in run["sweep"]["combinations"]}
    assert [rows["64", each]["verdict"] for each in ("1", "2", "nine")] == ["correct", "wrong", "invalid"]
    assert rows["2048", "1"]["verdict"] is None
    assert "2048" in rows["2048", "1"]["reason"]
    assert (run["patch"], run["notes"]) == (None, [])
    assert "not run" in kopt("show", run["run_id"]).stdout


def test_a_constant_that_changes_nothing_is_pointed_out(kopt):
    run = kopt.json("sweep", kopt.write("twice.cu", KERNEL), "--device", "cpu", "--set", "SPARE=1,2")
    assert [note.split()[0] for note in run["notes"]] == ["`SPARE`"]


def test_a_malformed_value_list_is_bad_input(kopt):
    assert "--set TILE=16,32" in kopt.error("sweep", kopt.write("twice.cu", KERNEL), "--set", "BLOCK=1;2")
