"""Every text comes back as it was written, in its own row."""

import csv

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pstl_lightning import InputError, TextDataModule
from pstl_lightning.datamodules.texts.files import read_text_table

AWKWARD = [
    'She said "no", twice; then | left',
    "One line,\nand another",
    "",
    "NA",
    '"',
    "tab\there",
    "# no comment",
    "!important",
    "007",
    "这部电影很好 😀",
    "مرحبا, بالعالم",
]
WRITERS = {
    "csv": lambda table, path: table.to_csv(path, index=False),
    "excel.csv": lambda table, path: table.to_csv(
        path, index=False, sep=";", encoding="utf-8-sig", lineterminator="\r\n"
    ),
    "csv.gz": lambda table, path: table.to_csv(path, index=False, quoting=csv.QUOTE_ALL),
    "tsv": lambda table, path: table.to_csv(path, index=False, sep="\t", encoding="utf-16"),
    "xlsx": lambda table, path: table.to_excel(path, index=False),
    "parquet": lambda table, path: table.to_parquet(path),
    "jsonl": lambda table, path: table.to_json(path, orient="records", lines=True),
}


def cells(path, column="text", **options):
    return read_text_table(path, "text", **options).named(column, "column").cells


@pytest.mark.parametrize("alone", [False, True])
@pytest.mark.parametrize("suffix", WRITERS)
def test_awkward_texts_survive_each_format(tmp_path, suffix, alone):
    table = pd.DataFrame({"label": "x", "Text": AWKWARD})
    WRITERS[suffix](table[["Text"]] if alone else table, path := tmp_path / f"texts.{suffix}")
    assert cells(path) == AWKWARD


@given(
    st.lists(st.text('a ,;|"\n\t', max_size=6).map(str.strip), min_size=1, max_size=5),
    st.sampled_from(",;\t"),
)
def test_any_texts_that_the_csv_module_wrote_come_back(tmp_path_factory, texts, sep):
    path = tmp_path_factory.mktemp("any") / "texts.csv"
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter=sep).writerows([("text", "label"), *((text, "x") for text in texts)])
    assert cells(path) == texts


@pytest.mark.parametrize("texts", [['"Great', "plain", 'it is 12"'], ['"Great" fun', "b, c"]])
@pytest.mark.parametrize("label", ["\tlabel", ""])
def test_unquoted_lines_keep_their_own_quotes(tmp_path, texts, label):
    if not label and texts[0] == '"Great':
        texts = texts[:2]  # With its closing quote, this is a sound CSV file of one text.
    (path := tmp_path / "texts.tsv").write_text("".join(f"{text}{label}\n" for text in ["text", *texts]))
    assert cells(path) == texts


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_one_text_of_a_megabyte_is_read(tmp_path, suffix):
    text = "word, and\n" * 100_000 + "end"
    WRITERS[suffix](pd.DataFrame({"text": [text], "label": "x"}), path := tmp_path / f"long.{suffix}")
    assert cells(path) == [text]


def test_the_sheet_and_the_header_are_those_with_the_text_column(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "book.xlsx") as book:
        pd.DataFrame({"notes": ["none"]}).to_excel(book, sheet_name="About")
        pd.DataFrame({"text": ["a", "b"]}).to_excel(book, sheet_name="Data", startrow=2)
    assert cells(path) == ["a", "b"]
    with pd.ExcelWriter(path, mode="a") as book:
        pd.DataFrame({"text": ["c"]}).to_excel(book, sheet_name="More")
    with pytest.raises(InputError, match="sheet"):
        cells(path)
    assert cells(path, sheet="more") == ["c"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,label\nfine,x\nnot, quoted,x\n", "line 3 has 3 cell"),
        ("a.csv", 'text,label\n"open,x\nnext,y\n', "line 2 has a quote"),
        ("a.csv", "", "is empty"),
        ("a.csv", "text,label\n", "no rows"),
        ("a.csv", "review;label\na;x\n", "text_column.*review, label"),
        ("a.xlsx", "text", "cannot be read"),
        ("a.parquet", "text", "cannot be read"),
    ],
)
def test_a_broken_file_is_refused_with_the_place(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        TextDataModule(tmp_path / name).setup()
