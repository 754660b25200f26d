import csv
import gzip
import zipfile

import pandas as pd
import pytest

from pstl_lightning.datamodules.tables import Layout, read_table, sheets
from pstl_lightning.errors import InputError

TABLE = pd.DataFrame(
    {"id": [f"P{at:02}" for at in range(12)], "bmi": "21.5", "city": "Orléans"}, dtype=object
)
CSV = TABLE.to_csv(index=False)
HEADER, ROWS = CSV.split("\n", 1)


def read(folder, content, name="table.csv", **layout):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_table(folder / name, name, Layout(**layout))


def save(path, **books):
    with pd.ExcelWriter(path) as book:
        for name, rows in books.items():
            pd.DataFrame(rows).to_excel(book, sheet_name=name, header=False, index=False)
    return path


SAVED = {
    "Windows-1252": CSV.encode("cp1252"),
    "Unicode text": CSV.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "semicolons": f"sep=;\n{CSV.replace(',', ';')}",
    "aligned": CSV.replace(",", "   "),
    "quoted and padded": TABLE.to_csv(index=False, quoting=csv.QUOTE_ALL).replace(",", ", "),
    "title": f"Our cohort, 2024\n{CSV}\nA note\n,,\n",
    "title as wide as the table": f"Study,ABC,2024a\n\n{CSV}",
    "export details": f"Study:,ABC,\nExported:,2021-03-01,\n{CSV}",
    "sparse group names": f",Baseline,\n{CSV}",
    "units": f"{HEADER}\n,kg/m2,\n{ROWS}",
    "questions and codes": f'{HEADER}\nWho?,How heavy?,Where?\n"{{""ImportId"":1}}",b,c\n{ROWS}',
    "sections": f"[Header],,\nName,Someone,Else\n[Data],,\n{CSV}",
    "separator after each row": f"{HEADER}\n" + ROWS.replace("\n", ",\n"),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_table_reads_alike_however_it_was_saved(tmp_path, form):
    assert read(tmp_path, SAVED[form]).to_dict("list") == TABLE.to_dict("list")


@pytest.mark.parametrize("top", ["", "Labels\n", "Study:,ABC\nExported:,2021-03-01\n\n"])
@pytest.mark.parametrize("values", [["cat", "dog", "NA", "cat"], ["1.5", "007", "-1", "2"]])
def test_two_columns_below_a_title_stay_text(tmp_path, top, values):
    table = pd.DataFrame({"file": [f"{at}.png" for at in range(4)], "label": values})
    assert read(tmp_path, top + table.to_csv(index=False)).to_dict("list") == table.to_dict("list")


def test_a_first_subject_who_answered_in_words_is_no_header(tmp_path):
    assert read(tmp_path, CSV.replace("21.5", "refused", 1)).iloc[0].tolist() == ["P00", "refused", "Orléans"]


def test_a_quoted_cell_may_hold_separators_and_lines(tmp_path):
    assert (
        read(tmp_path, CSV.replace("Orléans", '"Paris,\nthen ""Nice"""', 1)).city[0] == 'Paris,\nthen "Nice"'
    )


@pytest.mark.parametrize("note", ["Yes, twice.\nThen no", "Items:\n1,2"])
def test_prose_with_one_comma_and_two_lines_is_one_cell(tmp_path, note):
    table = pd.DataFrame({"note": ["a", "b", note, "c"], "label": [*"xyxy"]})
    assert read(tmp_path, table.to_csv(index=False)).note[2] == note


@pytest.mark.parametrize("sep", ["\t", ",", ", "])
@pytest.mark.parametrize("closing", ["Orléans", 'Orléans"', '"Orléans"'])
def test_a_stray_quote_never_swallows_rows(tmp_path, closing, sep):
    text = CSV.replace("P03,21.5,", 'P03,21.5,"').replace("P08,21.5,Orléans", f"P08,21.5,{closing}")
    with pytest.raises(InputError, match="quote that is not closed"):
        read(tmp_path, text.replace(",", sep))


def test_two_possible_headers_are_refused_until_one_is_chosen(tmp_path):
    path = save(tmp_path / "two.xlsx", data=[["Who", "Baseline", "Home"], ["", "bmi", "city"], *TABLE.values])
    with pytest.raises(InputError, match=r"row 1 \('Who'.* or row 2 \('bmi'.*Set header"):
        read_table(path, "two.xlsx")
    assert list(read_table(path, "two.xlsx", Layout(header=2))) == ["", "bmi", "city"]


def test_two_possible_separators_are_refused_until_one_is_chosen(tmp_path):
    text = "id;weight, kg\nP1;70,5\nP2;80,5\n"
    with pytest.raises(InputError, match=r"';' and at ','. Set sep"):
        read(tmp_path, text)
    assert read(tmp_path, text, sep=";")["weight, kg"].tolist() == ["70,5", "80,5"]


def test_a_sheet_is_chosen_by_name_unless_it_is_the_only_table(tmp_path):
    rows = [list(TABLE), *TABLE.values]
    assert read_table(save(tmp_path / "a.xlsx", notes=[["Read me"]], data=rows), "a").equals(TABLE)
    both = save(tmp_path / "both.xlsx", survey=rows, outcomes=rows[:9])
    for sheet in (None, "third"):
        with pytest.raises(InputError, match=r"sheets 'survey', 'outcomes'.*set sheet"):
            read_table(both, "both", Layout(sheet=sheet))
    assert len(read_table(both, "both", Layout(sheet="Outcomes"))) == 8


def test_a_workbook_whose_sheet_is_cut_off_is_refused(tmp_path):
    whole = save(tmp_path / "whole.xlsx", data=TABLE.values)
    with zipfile.ZipFile(whole) as source, zipfile.ZipFile(tmp_path / "cut.xlsx", "w") as cut:
        for name in source.namelist():
            cut.writestr(name, source.read(name)[: 900 if "sheet1" in name else None])
    with pytest.raises(InputError, match=r"cut\.xlsx cannot be read"):
        read_table(tmp_path / "cut.xlsx", "cut.xlsx")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("empty.csv", "", "holds no table"),
        ("bare.csv", HEADER, "header and no rows"),
        ("headless.csv", ROWS, "numbers for names"),
        ("cut.csv", CSV + "P99,2", "'P99' has 2 cells and the header 3"),
        ("shifted.csv", CSV + "P99,2,5,\n", "'P99' has 4 cells and the header 3"),
        ("cut.csv.gz", gzip.compress(CSV.encode(), mtime=0)[:-12], "truncated"),
        ("broken.xlsx", CSV, "cannot be read"),
        ("broken.parquet", CSV, "cannot be read"),
        ("old.xls", "", "Save the table as CSV"),
    ],
    ids=lambda value: value[:14] if isinstance(value, str) else "",
)
def test_a_faulty_file_is_refused_by_name(tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(tmp_path, content, name)


def test_a_table_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(sheets, "MAX_CELLS", 20)
    with pytest.raises(InputError, match="over 20 cells"):
        read(tmp_path, CSV)
