"""Texts in a table, beside their labels."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Literal

from pstl_lightning.datamodules.labels import LabelOptions
from pstl_lightning.datamodules.splits.samples import Indices
from pstl_lightning.datamodules.supervised.datamodule import SupervisedDataModule
from pstl_lightning.datamodules.supervised.dataset import SplitDataset
from pstl_lightning.datamodules.supervised.sets import SampleSet
from pstl_lightning.datamodules.texts.dataset import TextDataset, Texts
from pstl_lightning.datamodules.texts.files import read_text_table
from pstl_lightning.datamodules.texts.labelled import TextTable, labelled_sets
from pstl_lightning.errors import InputError
from pstl_lightning.files import find_data
from pstl_lightning.networks.backbones.texts.tokens import TextTokenizer

_BATCH_SIZES = (32, 16, 8, 4, 2)
_BATCH_TOKENS = 8192
_LONGEST_PADDING = 512
"""A short text is padded to a window at most."""


class TextDataModule(SupervisedDataModule[Texts]):
    """Texts and their labels from CSV, TSV, Excel, Parquet or JSON lines, in a seeded, stratified split.

    A repeated text counts once, whatever its letter case and spacing, and is never both learnt and tested.

    Example::

        TextDataModule("reviews.csv", text_column="review", label_column="stars", group="author")

    Args:
        train: Table of labelled texts. A relative path may also lie under ``PSTL_DATA``.
        test: Table to test on. Without one, what training leaves over is held out.
        predict: Table of texts for ``predict``. Default: the rows of ``train`` that have no label, or else
            the held-out ones.
        text_column: The column of texts, or a list of two for pairs.
        label_column: The column of classes or numbers. A list names columns of 0 and 1, or several numbers.
            Default: ``label``, or else the only column that could hold them.
        label_separator: What parts several labels in one cell, such as ``;``.
        group: A column, such as the author, whose texts stay on one side of a split. A column such as
            ``patient`` groups by itself, unless this is false.
        split: ``limited`` takes 400 texts to train and 40 to test; ``enough`` takes them all.
        train_size: Number of labelled texts, validation included, in place of the split's own.
        test_size: Number of test texts in place of the split's own. ``test_full`` always uses them all.
        val_split: Share, or number, of the labelled texts kept for validation.
        batch_size: Texts in a batch. Default: 32, or fewer if they are long.
        num_workers: Processes that prepare batches. They do not change any result.
        sheet: The sheet that holds the table, in a workbook where several could.
        split_column: The column of ``train``, ``val`` and ``test``, or one of 0 and 1 such as ``is_test``.
            False says that no column names splits.
        missing_labels: The cells, besides blank ones, that mean no label. With ``[]``, ``NA`` is a class.
        as_classes: Take each cell for a class, though it looks like a measurement or several labels.
    """

    batch_kind = "texts"

    def __init__(
        self,
        train: str | Path | None = None,
        test: str | Path | None = None,
        predict: str | Path | None = None,
        text_column: list[str] | str = "text",
        label_column: list[str] | str | None = None,
        label_separator: str | None = None,
        group: Literal[False] | str | None = None,
        split: Literal["limited", "enough"] = "limited",
        train_size: int | None = None,
        test_size: int | None = None,
        val_split: int | float = 0.1,
        batch_size: int | None = None,
        num_workers: int = 0,
        sheet: str | None = None,
        split_column: Literal[False] | str | None = None,
        missing_labels: list[str | int] | None = None,
        as_classes: bool = False,
    ) -> None:
        super().__init__(split, train_size, test_size, val_split, batch_size, num_workers)
        self.text_columns = [text_column] if isinstance(text_column, str) else list(text_column)
        if len(self.text_columns) not in (1, 2) or len(set(self.text_columns)) < len(self.text_columns):
            raise InputError(f"text_column: give one column, or two for pairs, and not {text_column}.")
        self.train = train
        self.test = test
        self.predict = predict
        self.sheet = sheet
        missing = None if missing_labels is None else list(map(str, missing_labels))
        self.label_options = LabelOptions(
            label_column, split_column, group, missing, as_classes, label_separator
        )

    @property
    def pairs(self) -> bool:
        """Whether each sample is two texts."""
        return len(self.text_columns) == 2

    def read(self) -> tuple[SampleSet[Texts], SampleSet[Texts] | None]:
        test = None if self.test is None else self._table(self.test, "test")
        pool, *tested = labelled_sets(self._training_table, test, self._options)
        return pool, tested[0] if tested else None

    def read_unlabelled(self) -> SampleSet[Texts] | None:
        if self.predict is not None:
            texts = self._table(self.predict, "predict").texts()
        else:
            rows = self._training_table.labelling(self._options).rows
            texts = self._training_table.texts([place for place, row in enumerate(rows) if not row.label])
        return SampleSet.unlabelled(texts.origin, texts) if len(texts) else None

    @property
    def _options(self) -> LabelOptions:
        return replace(self.label_options, numbers=self.wants_numbers)

    @cached_property
    def _training_table(self) -> TextTable:
        if self.train is None:
            raise InputError("TextDataModule needs train: a table with a column of texts and one of labels.")
        return self._table(self.train, "train")

    def _table(self, path: str | Path, option: str) -> TextTable:
        table = read_text_table(find_data(path, option), self.text_columns[0], self.sheet)
        return TextTable(table, self.text_columns)

    def _dataset(self, samples: SampleSet[Texts], indices: Indices, training: bool) -> TextDataset:
        tokenizer = getattr(self._module, "tokenizer", None)
        return TextDataset(samples, indices, tokenizer if isinstance(tokenizer, TextTokenizer) else None)

    def _training_batch_size(self, dataset: SplitDataset[Texts]) -> int:
        lengths = dataset.lengths()
        if self.batch_size or lengths is None:
            return self.batch_size or _BATCH_SIZES[0]
        padded = max(2 * lengths.mean(), min(lengths.max(), _LONGEST_PADDING))
        return next((size for size in _BATCH_SIZES if size * padded <= _BATCH_TOKENS), _BATCH_SIZES[-1])

    _evaluation_batch_size = _training_batch_size
