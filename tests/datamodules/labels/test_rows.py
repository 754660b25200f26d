"""Which column is taken for what, in a table that has nothing to do with images."""

import pytest

from pstl_lightning.datamodules.labels import Column, LabelOptions, LabelTable, read_label_table, read_rows
from pstl_lightning.datamodules.labels.classes import require_classes
from pstl_lightning.datamodules.tables import Layout
from pstl_lightning.errors import InputError

KINDS = ["cat", "dog", "eel"] * 4
ONE_HOT = {name: [int(kind == name) for kind in KINDS] for name in ("cat", "dog", "eel")}
SPLITS = ["train"] * 8 + ["val", "val", "test", "test"]


def rows(columns, **options):
    samples = Column("text", [f"sample {n}" for n in range(12)])
    table = LabelTable("t.csv", [samples, *(Column(k, list(map(str, v))) for k, v in columns.items())])
    return read_rows(table, samples, LabelOptions(**options)).rows


def labels(columns, **options):
    return [row.label for row in rows(columns, **options)]


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ({"animal": KINDS}, {}),
        ({"site": "ab" * 6, "Class Name": KINDS}, {}),
        ({"label": "ab" * 6, "The Animal": KINDS}, {"label_column": "the_animal"}),
        ({"": range(12), "Patient": [n // 2 for n in range(12)], "part": SPLITS, "animal": KINDS}, {}),
        (ONE_HOT, {}),
        ({name: ["1.0" if it else "" for it in cells] for name, cells in ONE_HOT.items()}, {}),
        ({**ONE_HOT, "old": "01" * 6}, {"label_column": ["cat", "Dog", "eel"]}),
    ],
)
def test_the_classes_are_found_by_option_by_name_or_for_want_of_another(columns, options):
    assert labels(columns, **options) == KINDS


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"animal": KINDS, "site": "ab" * 6}, r"\(animal, site\).*label_column"),
        ({"label": KINDS, "class": KINDS[::-1], "site": "ab" * 6}, r"\(label, class\)"),
        ({**ONE_HOT, "site": "ab" * 6}, r"or the list \[cat, dog, eel\]"),
        ({**ONE_HOT, "old": "01" * 6}, "'sample 1' is marked in dog, old"),
        ({"cat": ONE_HOT["cat"], "dog": ONE_HOT["dog"]}, "'sample 2' is marked in none"),
        ({**ONE_HOT, "cat": ["#N/A", *ONE_HOT["cat"][1:]]}, "'cat' has '#N/A' for 'sample 0'"),
        ({"split": SPLITS}, "no column for the classes"),
    ],
)
def test_doubt_about_the_classes_is_refused_with_the_candidates(columns, message):
    with pytest.raises(InputError, match=message):
        rows(columns)


@pytest.mark.parametrize("name", ["target", "train"])
def test_a_one_hot_class_may_have_any_name(name):
    columns = {name if kind == "cat" else kind: cells for kind, cells in ONE_HOT.items()}
    assert labels(columns) == [name, "dog", "eel"] * 4


def test_one_of_several_one_hot_columns_is_read_with_a_warning(caplog):
    assert labels(ONE_HOT, label_column="cat") == list("100" * 4)
    assert "cat and all the rest" in caplog.text


def test_the_run_says_what_it_took_for_what(caplog):
    caplog.set_level("INFO")
    rows({"animal": KINDS, "part": SPLITS})
    assert "samples in 'text'; classes in 'animal'; splits in 'part'" in caplog.text


def test_na_among_words_is_a_class_or_none_as_the_user_says():
    columns = {"label": ["EU", "NA", "?"] * 4}
    with pytest.raises(InputError, match=r"'NA'.*missing_labels to \[\].*\['\?', 'NA'\]"):
        rows(columns)
    assert labels(columns, missing_labels=["?"])[:3] == ["EU", "NA", ""]
    assert labels(columns, missing_labels=["?", "na"])[:3] == ["EU", "", ""]
    assert labels({"label": ["1", "NA", "0"] * 4})[:3] == ["1", "", "0"]


@pytest.mark.parametrize("name", ["split", "Set", "anything"])
def test_splits_may_be_spelt_in_many_ways(name):
    cells = ["train", "Train", "TRAINING", "train_set"] * 2 + ["Valid", "dev", "hold-out", "PublicTest"]
    assert [row.role for row in rows({"label": KINDS, name: cells})] == SPLITS


@pytest.mark.parametrize("name", ["split", "anything"])
@pytest.mark.parametrize("odd", ["", "tset", "train/test", "not test"])
def test_one_odd_cell_does_not_hide_a_column_of_splits(name, odd):
    columns = {"label": KINDS, name: [odd, *SPLITS[1:]]}
    with pytest.raises(InputError, match=f"'{name}' has '{odd}' for 'sample 0'.*split_column"):
        rows(columns)
    assert {row.role for row in rows(columns, split_column=False)} == {None}
    assert [row.role for row in rows(columns | {"label": ["", *KINDS[1:]]})] == [None, *SPLITS[1:]]


def test_a_column_called_split_is_not_ignored_for_its_codes():
    with pytest.raises(InputError, match="'Split' has '0'"):
        rows({"label": KINDS, "Split": "000000001122"})


def test_a_column_of_flags_is_a_split_if_the_user_says_so():
    columns = {"label": KINDS, "is_valid": [False] * 9 + [True] * 3}
    with pytest.raises(InputError, match="is_valid may mark a split"):
        rows(columns)
    assert [row.role for row in rows(columns, split_column="is_valid")] == ["train"] * 9 + ["val"] * 3


def test_the_only_column_may_have_a_class_called_train():
    assert rows({"vehicle": ["train", "train", "bus"] * 4})[0][:2] == ("train", None)


@pytest.mark.parametrize(
    ("cells", "sign"),
    [
        *((["rust", "scab", f"rust{sep}scab"], "several") for sep in ("|", " ", ", ", ";", "/", "+")),
        (["rust", "rust|spot"], "several"),
        (["['rust']", "['rust', 'spot']"], "several"),
        (["rust", '{"choices": ["scab", "spot"]}'], "several"),
        (["0", "0.5", "1"] * 9, "'0.5' is a fraction"),
        (["0", "2,5"] * 9, "fraction"),
        (["10%", "20%"] * 9, "fraction"),
        ([str(n * 7 % 45) for n in range(60)], "60 rows have 45 different numbers"),
        ([str(18 + n % 60) for n in range(400)] + ["95"], "401 rows have 61"),
        ([f"a caption, no. {n}" for n in range(20)], "another label in every row"),
    ],
)
def test_several_labels_and_measurements_are_no_classes(cells, sign):
    remedy = {"several": "label_separator", "another": "label_column"}.get(sign.split()[0], "TextRegressor")
    with pytest.raises(InputError, match=f"{sign}.*{remedy}.*as_classes"):
        require_classes(cells, "t.csv")


@pytest.mark.parametrize(
    "cells",
    [
        ["pine", "pine cone", "oak"],
        ["tench, Tinca tinca", "goldfish, Carassius auratus"],
        ["A+", "A", "B"],
        ["Apple, healthy", "Grape, healthy"],
        ["-1", "1"],
        [str(n % 102) for n in range(300)],
        [str(3 * n) for n in range(30)] * 4,
    ],
)
def test_ordinary_classes_are_not_suspected(cells):
    assert require_classes(cells, "t.csv") is None


def test_valid_and_invalid_are_no_splits():
    assert {row.role for row in rows({"label": KINDS, "status": ["valid"] * 11 + ["invalid"]})} == {None}


@pytest.mark.parametrize(
    ("name", "content"), [("a.jsonl", '{"text": "hi"}\n'), ("a.json", '[{"text": "hi"}]')]
)
def test_one_record_is_a_table(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert read_label_table(tmp_path / name, Layout()).named("text", "text_column").cells == ["hi"]
