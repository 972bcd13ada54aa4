from kopt_daemon.targets.cuda.search.code_view import code_view
from tests.search.scripted import prepared


def test_a_long_launcher_is_shown_with_the_definitions_that_its_launch_uses():
    filler = "    unrelated();\n" * 40
    original = prepared(
        "#define GAIN 3\n__global__ void fill(int* y, int gain) { y[blockIdx.x] = gain; }\n"
        f"void launch(int* y, int n) {{\n    int secret = 7;\n    int blocks = n / 2;\n{filler}"
        "    fill<<<blocks, 1>>>(y, GAIN);\n}\n"
    )
    text = code_view(original, original.source).text
    assert all(each in text for each in ("#define GAIN 3", "void launch(int* y, int n)", "int blocks = n / 2;"))
    assert "secret" not in text


def test_the_excerpt_has_the_whole_launch_the_loops_around_it_and_all_that_sets_its_sizes():
    needed = [
        "int rows = 4 * n;",
        "while (rows % 3) rows++;",
        "int* y;",
        "cudaMalloc(&y, rows * sizeof(int));",
        "cudaMemset(y, 0, rows);",
        "for (int step = 1; step <= n; step *= 2) {",
    ]
    filler, arguments = "    unrelated();\n" * 40, "\n" * 9 + "rows / step);"
    original = prepared(
        "__global__ void fill(int* y, int gain) { y[0] = gain; }\nvoid launch(int n) {\n"
        + "".join(f"    {each}\n    if (n) {{ int secret = 7; }}\n" for each in needed)
        + f"{filler}    fill<<<step, 1>>>(y,{arguments}\n    }}\n}}\n"
    )
    text = code_view(original, original.source).text
    assert [each for each in (*needed, "rows / step);") if each not in text] == [] and "secret" not in text
