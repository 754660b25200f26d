import csv
import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pstl_lightning import files
from pstl_lightning.errors import InputError
from pstl_lightning.files import open_text, write_csv


def read(path, content):
    path.write_bytes(content)
    with open_text(path) as text:
        return text.read()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_excels_encodings_give_the_same_text(tmp_path, encoding, pack):
    text = "id;größe;µg/l\nP1;Orléans;“5 €” \u2013 ok\n"
    assert read(tmp_path / "table", pack(text.replace("\n", "\r\n").encode(encoding))) == text


@given(st.text(st.characters(codec="utf-8", exclude_characters="\r")), st.sampled_from(["utf-8", "utf-16"]))
def test_unicode_is_never_taken_for_another_encoding(tmp_path_factory, text, encoding):
    assert read(tmp_path_factory.getbasetemp() / "text", f"id,{text}".encode(encoding)) == f"id,{text}"


@pytest.mark.parametrize("size", [2, 4, 6, 8])
def test_a_sample_that_ends_inside_a_character_does_not_change_the_encoding(tmp_path, monkeypatch, size):
    monkeypatch.setattr(files, "_SAMPLE_BYTES", size)
    assert read(tmp_path / "table", "aéé,金é,x\n".encode()) == "aéé,金é,x\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"\x89\x81\x8d\x90", "not a text file"), (gzip.compress(b"a" * 99, mtime=0)[:-9], "gzip")],
)
def test_what_is_no_text_is_refused_by_name(tmp_path, content, message):
    with pytest.raises(InputError, match=f"odd.csv.*{message}"):
        read(tmp_path / "odd.csv", content)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_late_byte_of_another_encoding_is_refused_and_not_replaced(tmp_path, monkeypatch, pack):
    monkeypatch.setattr(files, "_SAMPLE_BYTES", 64)
    with pytest.raises(InputError, match=r"late\.csv begins as UTF-8 .*0xe9.*Save it as UTF-8"):
        read(tmp_path / "late.csv", pack(("Anna\n" * 99 + "José\n").encode("cp1252")))


def test_signed_numbers_stay_as_they_are_and_formulas_become_text(tmp_path):
    numbers, formulas = (
        ["-1", "+2", "-0.5", "-1e-3", -1],
        ["=1+1", "-1+2", "-A1", "@SUM(A1)", " =1", "-1\n=2"],
    )
    write_csv(tmp_path / "out.csv", {"-1": numbers + formulas})
    with (tmp_path / "out.csv").open(newline="") as file:
        written = [cell for [cell] in csv.reader(file)]
    assert written == ["-1", *map(str, numbers), *(f"'{formula}" for formula in formulas)]
