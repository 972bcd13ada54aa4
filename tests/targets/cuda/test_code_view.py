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
