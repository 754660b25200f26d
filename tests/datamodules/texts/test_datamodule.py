import json

import pandas as pd
import pytest

from pstl_lightning import InputError, TextDataModule
from tests.text_samples import text_table


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def data_from(table, **options):
    table.to_csv("train.csv", index=False)
    return TextDataModule("train.csv", split="enough", **options)


def rows_of(*loaders):
    return [int(row) for loader in loaders for row in loader.dataset.sample_ids]


def sides(data):
    return (
        rows_of(data.train_dataloader()),
        rows_of(data.val_dataloader()),
        rows_of(data.full_test_dataloader()),
    )


def test_without_a_model_batches_are_texts_with_their_labels():
    table = text_table()
    data = data_from(table)
    texts, labels = next(iter(data.train_dataloader()))
    assert [data.classes[label] for label in labels] == table.set_index("text").label[texts].tolist()


def test_a_text_in_another_case_or_spacing_is_on_one_side():
    table = text_table(45)
    again = table.assign(text=table.text.str.upper().str.replace(" ", " \n\u00a0"))
    train, val, test = ({row % 45 for row in side} for side in sides(data_from(pd.concat([table, again]))))
    assert len(train) + len(val) + len(test) == len(train | val | test) == 45


def test_a_test_file_s_texts_and_swapped_pairs_are_not_learnt():
    table = text_table().assign(other=text_table(seed=1).text)
    table[:30].rename(columns={"text": "other", "other": "text"}).to_csv("test.csv", index=False)
    train, val, test = sides(data_from(table, test="test.csv", text_column=["text", "other"]))
    assert sorted(train + val) == list(range(30, 90)) and len(test) == 30


def test_a_group_is_on_one_side():
    table = text_table().assign(thread=[f"t{row // 6}" for row in range(90)])
    data = data_from(table, group="Thread")
    train, val, test = ({row // 6 for row in side} for side in sides(data))
    assert len(train) + len(val) + len(test) == 15
    assert len(set(data.train_dataloader().dataset.sample_groups)) == len(train)


def test_a_split_column_holds_out_its_rows_and_unlabelled_ones_are_predicted():
    table = text_table().assign(split=["train"] * 60 + ["test"] * 30)
    table.loc[[3, 70], "label"] = ""
    data = data_from(table)
    assert sorted(sides(data)[2]) == [row for row in range(60, 90) if row != 70]
    assert rows_of(data.predict_dataloader()) == [3, 70]


def test_half_an_emoji_does_not_stop_the_reading():
    records = text_table().to_dict("records")
    records[0]["text"] += " \ud83d"
    with open("train.jsonl", "w") as file:  # noqa: PTH123
        file.writelines(json.dumps(record) + "\n" for record in records)
    assert sum(map(len, sides(TextDataModule("train.jsonl", split="enough")))) == 90


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group": "writer"}, "group: .*no column 'writer'"),
        ({"group": "thread"}, "no thread in row 89"),
        ({"text_column": ["text", "label", "thread"]}, "text_column"),
        ({"label_column": "stars"}, "label_column: .*no column 'stars'"),
        ({"test": "new.csv"}, "new.csv has no labels"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    text_table(seed=1)[["text"]].to_csv("new.csv", index=False)
    table = text_table().assign(thread=[*map(str, range(100, 189)), ""])
    with pytest.raises(InputError, match=message):
        data_from(table, **options).setup()
