import pytest

from narrowgauge import DataError
from narrowgauge.data.companions import model_vocabulary
from narrowgauge.data.text_files import read_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize(
    "text",
    [
        "a.jpg 猫\nb.jpg 犬\n",
        "text,label\n±§¶• 🤖,1\n¿¡,0\n",
        'text,label\n<meta charset="windows-1252"> café,1\n',
        "text,label\na +AGE- b ~{<:Ky2;S{#,~},1\n",
        "a b c,1\n" * 40_000 + "café,1\n",
    ],
    ids=["short", "signs", "declares-another", "like-utf-7", "late-accent"],
)
def test_unicode_is_never_mistaken(tmp_path, text, encoding, caplog):
    (tmp_path / "a.csv").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "a.csv") == text
    assert not caplog.text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("text,label\nle café était très bon,1\nça ne va pas,0\n", "cp1252"),
        ("text,label\nочень хороший фильм,1\nплохой фильм,0\n", "cp1251"),  # noqa: RUF001
        ("text,label\nとても良い映画です,1\n悪い映画でした,0\n", "shift_jis"),
    ],
)
def test_another_encoding_is_read_with_a_warning(tmp_path, text, encoding, caplog):
    (tmp_path / "a.csv").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "a.csv") == text
    assert "is not UTF-8" in caplog.text


def test_an_empty_file_is_text_and_a_binary_one_is_not(tmp_path):
    (tmp_path / "a.csv").touch()
    assert read_text(tmp_path / "a.csv") == ""
    (tmp_path / "a.csv").write_bytes(bytes(range(256)))
    with pytest.raises(DataError, match="not plain text"):
        read_text(tmp_path / "a.csv")


def test_spaces_in_a_vocabulary(tmp_path):
    file = tmp_path / "letters.txt"
    file.write_text("a  \n\tb\n \n\u3000\n", encoding="utf-8")
    assert model_vocabulary(None, file) == ("a", "b", " ", "\u3000")
    file.write_text("a\n   \nb\n")
    with pytest.raises(DataError, match="line 2, holds only spaces"):
        model_vocabulary(None, file)


def test_one_stray_byte_does_not_garble_a_utf8_file(tmp_path):
    (tmp_path / "a.txt").write_bytes("le café était très bon\n".encode() * 9 + b"caf\xe9 noir\n")
    with pytest.raises(DataError, match="line 10, is not UTF-8"):
        read_text(tmp_path / "a.txt")
