import codecs
import errno
import os
import resource

import pytest

from kopt_daemon.core.errors import InputError
from kopt_daemon.core.source import FileChange
from kopt_daemon.source.text.decoding import MAX_SOURCE_BYTES
from kopt_daemon.source.text.files import read_source, write_changes


@pytest.mark.parametrize(
    ("mark", "encoding", "comment"),
    [
        (b"", "utf-8", "😀\f"),
        (codecs.BOM_UTF8, "utf-8", "转置"),
        (codecs.BOM_UTF16_LE, "utf-16-le", "😀"),
        (codecs.BOM_UTF16_BE, "utf-16-be", "é"),
        (b"", "utf-16-le", "é"),
        (b"", "gbk", "矩阵转置"),
        (b"", "latin-1", "Größe réduite"),
        (b"", "cp1252", "Die Größe der Kachel"),  # Its two high bytes in a row are also a Chinese character.
    ],
)
def test_an_edit_keeps_the_encoding(tmp_path, mark, encoding, comment):
    path, text = tmp_path / "核 a.cu", f"// {comment}\r\nint a;\nint b;"
    path.write_bytes(mark + text.encode(encoding))
    assert read_source(path).text == text
    write_changes([FileChange(path=str(path), before=text, after=text + " int c;")])
    assert path.read_bytes() == mark + (text + " int c;").encode(encoding)


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"a = 1\r\n\x1a",
        b"int a; // caf\xe9",
        "int a; // 转置".encode()[:-1] + b"\nint b;",
        "// é\n".encode() + b"// \xe9\x81\nint a;",
        codecs.BOM_UTF8 + b"// \xe9\nint a;",
        codecs.BOM_UTF32_BE + "int a;".encode("utf-32-be"),
        "// 行列の転置ソ\nint a;".encode("shift_jis"),
        "// умножение матриц\nint a;".encode("cp1251"),
        b"int a;\n" * 40_000 + b"// \xe9\n",
        b"int a;\n" * 40 + b"\0",
    ],
    ids=lambda data: repr(data[-12:]),
)
def test_bytes_that_an_edit_does_not_touch_stay(tmp_path, data):
    path = tmp_path / "a.cu"
    path.write_bytes(data)
    text = read_source(path).text
    write_changes([FileChange(path=str(path), before=text, after=text + "\n")])
    assert path.read_bytes().rstrip(b"\0\n") == data.rstrip(b"\0\n") != path.read_bytes()


@pytest.mark.parametrize(("old", "new"), [(b"// a\n", '"≤"'.encode()), (b"// caf\xe9\n", rb'"\u2264"')])
def test_a_new_character_keeps_its_meaning(tmp_path, old, new):
    path = tmp_path / "a.cu"
    path.write_bytes(old)
    text = read_source(path).text
    write_changes([FileChange(path=str(path), before=text, after=text + '"≤"')])
    assert path.read_bytes() == old + new


def test_writing_keeps_the_link_and_the_mode_and_refuses_a_changed_file(tmp_path):
    real, link = tmp_path / "real.cu", tmp_path / "link.cu"
    real.write_text("a")
    real.chmod(0o640)
    link.symlink_to(real)
    change = FileChange(path=str(link), before="a", after="b")
    write_changes([change])
    with pytest.raises(InputError, match="changed on disk"):
        write_changes([change])
    assert (link.is_symlink(), real.read_text(), real.stat().st_mode & 0o777) == (True, "b", 0o640)
    assert sorted(tmp_path.iterdir()) == [link, real]


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.mkdir(), "not a regular file"),
        (lambda path: path.write_bytes(b"\x7fELF\0\0\0\0\0\0\0\0\x01\x02\x03"), "not a text file"),
        (lambda path: path.write_bytes(bytes(range(1, 256)) * 8), "not a text file"),
        (lambda path: path.write_bytes(b" " * (MAX_SOURCE_BYTES + 1)), "over the limit of 16 MB"),
    ],
)
def test_unreadable_input_says_why(tmp_path, make, reason):
    make(tmp_path / "a.cu")
    with pytest.raises(InputError, match=reason):
        read_source(tmp_path / "a.cu")


def test_a_name_that_is_not_utf8_is_bad_input(tmp_path):
    path = tmp_path / os.fsdecode(b"caf\xe9.cu")
    path.write_text("int a;")
    with pytest.raises(InputError, match="Rename"):
        read_source(path)


def test_writing_keeps_the_file_itself_with_its_owner_and_hard_links(tmp_path):
    path, twin = tmp_path / "a.cu", tmp_path / "twin.cu"
    path.write_text("int a, b;")
    twin.hardlink_to(path)
    if os.geteuid() == 0:
        os.chown(path, 1234, 5678)
    before = path.stat()
    write_changes([FileChange(path=str(path), before="int a, b;", after="int a;")])
    after = path.stat()
    assert (after.st_ino, after.st_uid, after.st_gid) == (before.st_ino, before.st_uid, before.st_gid)
    assert twin.read_text() == "int a;"


def test_a_file_that_cannot_grow_leaves_every_file_as_it_was(tmp_path):
    paths = [tmp_path / "a.cu", tmp_path / "b.cu"]
    for path in paths:
        path.write_text("old")
    changes = [
        FileChange(path=str(path), before="old", after="new" * n) for path, n in zip(paths, (2, 99), strict=True)
    ]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(InputError, match=r"b\.cu: File too large\. No file was changed"):
            write_changes(changes)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path: path.read_text() for path in tmp_path.iterdir()} == dict.fromkeys(paths, "old")


def test_the_old_text_outlives_a_disk_that_fails_for_good(tmp_path, monkeypatch):
    path, write = tmp_path / "a.cu", os.pwrite
    path.write_text("old")

    def failing(descriptor, content, offset):
        if os.fstat(descriptor).st_ino == path.stat().st_ino:
            write(descriptor, b"#", 0)
            raise OSError(errno.EIO, "Input/output error")
        return write(descriptor, content, offset)

    monkeypatch.setattr(os, "pwrite", failing)
    with pytest.raises(InputError, match="its old text is in") as raised:
        write_changes([FileChange(path=str(path), before="old", after="new")])
    (backup,) = tmp_path.glob("*.kopt-backup")
    assert (backup.read_text(), str(backup) in str(raised.value)) == ("old", True)


@pytest.mark.parametrize("encoding", ["utf-8", "gbk"])
def test_a_file_cut_inside_its_last_character_opens(tmp_path, encoding):
    path, data = tmp_path / "k.cu", "int tile = 16;\n// 中文注释，每个线程一个元素".encode(encoding)[:-1]
    path.write_bytes(data)
    before = read_source(path).text
    write_changes([FileChange(path=str(path), before=before, after=before.replace("16", "32"))])
    assert path.read_bytes() == data.replace(b"16", b"32")
