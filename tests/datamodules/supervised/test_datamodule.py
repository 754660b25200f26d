"""What any labelled samples get from their DataModule, shown on rows of numbers that differ in length."""

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from pstl_lightning.datamodules.supervised import dataset
from pstl_lightning.datamodules.supervised.datamodule import SupervisedDataModule
from pstl_lightning.datamodules.supervised.sets import SampleSet
from pstl_lightning.errors import InputError
from pstl_lightning.modules.supervised.scoring import outputs_of


class Rows:
    """Sample `n` is the number `n`, repeated a few times."""

    def __init__(self, numbers):
        self.digests = np.array(numbers, np.int64)

    def __len__(self):
        return len(self.digests)

    def name(self, index):
        return f"row {index}"


class RowDataset(dataset.SplitDataset):
    batch_length = 40

    def inputs(self, positions):
        numbers = self.samples.inputs.digests[self.indices[positions]]
        return [torch.full((1 + 7 * number % 11,), number) for number in numbers]

    def join(self, inputs):
        return {"numbers": pad_sequence(list(inputs), batch_first=True)}

    def lengths(self):
        return 1 + 7 * self.samples.inputs.digests[self.indices] % 11


class RowData(SupervisedDataModule):
    batch_kind = "rows"

    def __init__(self, labels, names="abc", test=None, numbers=None, train_size=None):
        super().__init__("limited", train_size, None, 0.1, 8, 0)
        rows = Rows(range(len(labels)) if numbers is None else numbers)
        self.given = SampleSet("train", rows, labels, tuple(names)), test

    def read(self):
        return self.given

    def read_unlabelled(self):
        return SampleSet.unlabelled("new", Rows(range(100, 0, -1)))

    def _dataset(self, samples, indices, training):
        return RowDataset(samples, indices)


class Regressor:
    wants_numbers = True


def test_answers_keep_the_order_of_inputs_that_were_batched_by_length(monkeypatch):
    monkeypatch.setattr(dataset.Runs, "_SAMPLES", 64)
    shapes, answers, names = [], [], []

    def first_number(numbers):
        shapes.append(numbers.shape)
        return numbers[:, 0]

    data = RowData(np.arange(60) % 3)
    for inputs, ids in data.predict_dataloader():
        answers += outputs_of(first_number, inputs).tolist()
        names += ids
    assert answers == list(range(100, 0, -1))
    assert names == [f"row {n}" for n in range(100)]
    assert max(shape.numel() for shape in shapes) <= RowDataset.batch_length
    assert sum(shape.numel() for shape in shapes) < 1.2 * data.predict_dataloader().dataset._lengths.sum()


def test_scored_samples_are_sorted_by_length_and_keep_their_targets():
    data = RowData(np.arange(200) % 3, train_size=40)
    batches = list(data.full_test_dataloader())
    numbers = torch.cat([inputs["numbers"][:, 0] for inputs, _ in batches])
    assert sorted(numbers.tolist()) == data.indices.full_test.tolist()
    assert torch.equal(torch.cat([targets for _, targets in batches]), numbers % 3)
    widths = [inputs["numbers"].shape[1] for inputs, _ in batches]
    assert widths == sorted(widths)


@pytest.mark.parametrize("seed", range(3))
def test_the_rarest_label_is_trained_on_and_common_ones_keep_their_shares(seed):
    labels = np.random.default_rng(seed).random((1000, 3)) < [0.5, 0.2, 0]
    labels[[17, 600], 2] = True
    data = RowData(labels, train_size=50)
    data.seed = seed
    assert labels[data.indices.train, 2].any()
    assert abs(labels[np.r_[data.indices.train, data.indices.val], 1].mean() - labels[:, 1].mean()) < 0.03


def test_every_tenth_of_the_numbers_gets_a_tenth_of_the_labelled_samples():
    values = np.random.default_rng(0).lognormal(size=(1000, 1))
    split = RowData(values, ["mass"], train_size=50).indices
    counts, _ = np.histogram(
        values[np.r_[split.train, split.val]], np.quantile(values, np.linspace(0, 1, 11))
    )
    assert counts.tolist() == [5] * 10


def test_more_labels_than_samples_to_train_on_still_split():
    labels = np.random.default_rng(0).random((200, 60)) < 0.03
    split = RowData(labels, map(str, range(60)), train_size=20).indices
    assert (len(split.train), len(split.val), len(split.full_test)) == (18, 2, 180)


def test_a_test_set_with_several_labels_is_matched_by_name_to_classes():
    test = SampleSet("test", Rows([100, 101]), np.array([[True, True], [False, True]]), ("new", "B"))
    data = RowData(np.arange(30) % 3, test=test)
    assert (data.kind, data.classes) == ("multilabel", ["a", "b", "c", "new"])
    assert sorted(data.full_test_dataloader().dataset.targets.tolist()) == [[0, 1, 0, 0], [0, 1, 0, 1]]


def test_a_regressor_reads_numbered_classes_as_their_numbers_and_refuses_words():
    data = RowData(np.arange(30) % 3, ["10", "2.5", "-1"])
    as_classes = data.fingerprint()
    data.read_for(Regressor)
    targets = data.train_dataloader().dataset.targets
    assert targets[:, 0].tolist() == [[10, 2.5, -1][at % 3] for at in data.indices.train]
    assert data.fingerprint() != as_classes
    words = RowData(np.arange(30) % 3)
    words.read_for(Regressor)
    with pytest.raises(InputError, match=r"classes, such as 'a'.*classifier"):
        words.setup("fit")


def test_repeats_whose_labels_conflict_are_named_and_left_out(caplog):
    split = RowData(np.arange(32) % 3, numbers=[*range(30), 0, 5]).indices
    assert sorted(np.r_[split.train, split.val, split.full_test]) == [n for n in range(30) if n != 5]
    assert "row 5 (c) and row 31 (b)" in caplog.text
