"""Several labels a sample, and numbers, from a table's cells."""

import numpy as np
import pytest

from pstl_lightning.datamodules.labels import (
    Column,
    LabelOptions,
    LabelTable,
    encode_labels,
    read_rows,
    require_fitting,
)
from pstl_lightning.errors import InputError

MARKS = [[True, False], [True, True], [False, False], [False, True]]
NAN = np.nan


def read(columns, like=None, **options):
    count = len(next(iter(columns.values())))
    samples = Column("text", [f"sample {n}" for n in range(count)])
    table = LabelTable("t.csv", [samples, *(Column(k, list(map(str, v))) for k, v in columns.items())])
    return read_rows(table, samples, LabelOptions(**options), like)


def encoded(columns, like=None, **options):
    labelling = read(columns, like, **options)
    rows = [row for row in labelling.rows if row.label]
    require_fitting(rows, like or labelling, LabelOptions(**options))
    labels, names = encode_labels(rows, like or labelling)
    return labels.tolist(), names


@pytest.mark.parametrize(
    ("cells", "separator"),
    [
        (["rust", "scab; Rust;rust", "", "scab;"], ";"),
        (["rust", "rust  scab", "", "scab"], " "),
        (['["rust"]', '["rust", "scab"]', "[]", "scab"], ","),
        (["['rust']", "['rust' 'scab']", "[]", '{"choices": ["scab"]}'], ","),
    ],
)
def test_a_cell_holds_any_number_of_labels(cells, separator):
    assert encoded({"labels": cells}, label_separator=separator) == (MARKS, ("rust", "scab"))


@pytest.mark.parametrize("separator", ["|", ";", ",", " "])
def test_the_separator_that_a_refusal_names_reads_the_cells(separator):
    columns = {"labels": ["rust", f"rust{separator}scab", "", "scab"]}
    with pytest.raises(InputError) as refusal:
        encoded(columns)
    assert f"label_separator to {separator!r}" in str(refusal.value)
    assert encoded(columns, label_separator=separator)[0] == MARKS


def test_a_blank_cell_is_unlabelled_if_the_user_says_so_or_all_are():
    first = read({"labels": ["a", "a;b", "", "?"]}, label_separator=";")
    assert [bool(row.label) for row in first.rows] == [True, True, True, False]
    assert not read({"labels": ["a", ""]}, label_separator=";", missing_labels=[""]).rows[1].label
    assert not any(row.label for row in read({"labels": ["", ""]}, first, label_separator=";").rows)


@pytest.mark.parametrize("no", ["0", "", "no"])
def test_listed_columns_are_labels_in_their_order(no):
    columns = {"scab": ["1", "1.0", no, no], "rust": [no, "yes", no, "1"]}
    assert encoded(columns, label_column=["scab", "rust"]) == (MARKS, ("scab", "rust"))


def test_listed_columns_with_one_mark_a_row_are_classes():
    columns = {"scab": [1, 0, "", 0], "rust": [0, 1, "", 1]}
    assert encoded(columns, label_column=["scab", "rust"]) == ([1, 0, 0], ("rust", "scab"))


def test_a_further_table_of_labels_is_not_taken_for_classes_and_needs_every_column():
    options = {"label_column": ["a", "b"]}
    first = read({"a": [1, 1, 0], "b": [0, 1, 0]}, **options)
    assert encoded({"b": [0, 1], "a": [1, 0]}, first, **options) == ([MARKS[0], MARKS[3]], ("a", "b"))
    with pytest.raises(InputError, match="lacks 'b'"):
        read({"a": [1, 0]}, first, **options)


def test_an_uncertain_finding_is_not_taken_for_yes_or_no():
    with pytest.raises(InputError, match="'a' has '-1' for 'sample 1'"):
        read({"a": [1, -1, 0], "b": [1, 0, 0]}, label_column=["a", "b"])


def test_numbers_may_be_missing_and_a_row_without_any_is_unlabelled():
    columns = {"Age": ["3", "NA", "", "0"], "mass": ["2,5", "1e2", "n/a", ""], "site": "abab"}
    options = {"label_column": ["age", "mass"], "numbers": True}
    labels, names = encoded(columns, **options)
    np.testing.assert_array_equal(labels, [[3, 2.5], [NAN, 100], [0, NAN]])
    assert names == ("Age", "mass")
    labels, names = encoded({"MASS": [7, 8]}, read(columns, **options), **options)
    np.testing.assert_array_equal(labels, [[NAN, 7], [NAN, 8]])


def test_the_numbers_are_found_by_name_or_for_want_of_another():
    assert encoded({"site": "ab", "score": [4, 2.5]}, numbers=True) == ([[4], [2.5]], ("score",))
    assert encoded({"depth": [4, 2.5]}, numbers=True)[1] == ("depth",)


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"label": ["3", "cat"]}, {}, "'cat'.*classifier"),
        ({"label": ["3", "inf"]}, {}, "'inf'"),
        ({"label": ["900", "1,250"]}, {}, "decimals or thousands"),
        ({"rbc": [5, 7], "wbc": [2, 1]}, {}, r"\(rbc, wbc\).*label_column"),
        ({"label": [5, 7]}, {"label_separator": ";"}, "label_separator is for a classifier"),
    ],
)
def test_doubt_about_numbers_is_refused(columns, options, message):
    with pytest.raises(InputError, match=message):
        read(columns, numbers=True, **options)
