from tests.support import private_kopt


def test_show_writes_a_runs_page_and_overwrites_no_source(tmp_path):
    with private_kopt(tmp_path) as kopt:
        source = kopt.example("transpose_tiled.cu")
        run = kopt.json("optimize", source, "--device", "cpu", "--llm", "none")
        kopt("show", "--html", "out/run.html")
        assert "would overwrite" in kopt.error("show", "--html", source)
    page = (kopt.folder / "out/run.html").read_text()
    assert run["run_id"] in page
    assert 'class="result"' in page and 'id="search"' in page
    assert "__global__" in source.read_text()
