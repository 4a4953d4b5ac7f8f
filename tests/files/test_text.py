import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outrider import OutriderError
from outrider.files import text
from outrider.files.text import read_lines, read_stream, read_text
from tests.cli.test_commands import invoke

WESTERN = "Schöne Grüße aus Köln.\nDas Café öffnet später, und der Kuchen kostet fünf €.\n"


@pytest.mark.parametrize(
    ("encoding", "content"),
    [
        *((name, WESTERN) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252")),
        ("cp1252", "Why is the sky blue?\n" * 20_000 + "It costs £5.\n"),
        ("cp1252", "id,prompt\n1,café\n"),
        ("cp1250", "Proszę napisać, dlaczego niebo jest błękitne, a słońce świeci na żółto.\n"),
        ("cp1251", "Почему небо голубое, и море солёное?\n"),
        ("cp932", "空はなぜ青いのですか。教えてください。\n"),
        ("utf-8", "\x1b[32mok\x1b[0m\n"),
        ("utf-8", "%PDF-1.4 is which format?\n"),
        ("utf-8", '<meta charset="windows-1252"> café\n'),
        ("utf-8", ""),
    ],
    ids=range(14),
)
def test_every_reader_gives_the_text_that_was_saved(tmp_path, encoding, content):
    (path := tmp_path / "in.txt").write_bytes(
        data := content.replace("\n", "\r\n").encode(encoding)
    )
    assert read_text(path) == "".join(read_lines(path)) == content
    assert read_stream(io.BytesIO(data), "input") == content


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")))
def test_utf_8_is_never_taken_for_another_encoding(content):
    assert read_stream(io.BytesIO(content.encode()), "input") == content


def test_a_code_page_is_named_once(tmp_path, caplog):
    (path := tmp_path / "in.txt").write_bytes(WESTERN.encode("cp1252"))
    assert read_text(path) == read_text(path)
    assert caplog.messages == [
        f"{path} is read as Windows-1252. If that is wrong, save it as UTF-8."
    ]


@pytest.mark.parametrize(
    "data",
    [
        ("Why is the sky blue?\n" * 50 + "A caf\u00e9\n").encode() + b"It\x92s\n",
        (WESTERN * 50).encode() + b"It\x92s\n",
        "prompt\nQual è la città più grande?\n".encode("cp1252"),
    ],
    ids=range(3),
)
def test_a_doubtful_or_mixed_encoding_is_refused_and_not_garbled(data):
    with pytest.raises(OutriderError, match=r"line \d+, is not UTF-8"):
        read_stream(io.BytesIO(data), "input")


def test_text_past_the_sample_is_utf_8_or_is_refused_by_its_line(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "_SAMPLE", 100)
    content = "plain\n" * 5000 + "café au lait"
    (path := tmp_path / "in.txt").write_bytes(content.encode())
    assert "".join(read_lines(path)) == content
    path.write_bytes(content.encode("cp1252"))
    with pytest.raises(OutriderError, match="line 5001, is not UTF-8"):
        list(read_lines(path))


def test_a_chat_reads_its_turns_in_any_encoding(target):
    command = ["chat", target, "--max-tokens", 8, "--seed", 1, "--temperature", 1]
    answers = {
        invoke(*command, stdin=WESTERN.encode(e)).stdout for e in ("utf-8", "utf-16", "cp1252")
    }
    assert len(answers) == 1 and answers.pop().strip()
