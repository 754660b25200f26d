from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from pstl_lightning.tasks.regression.task import Regression
from pstl_lightning.tasks.task import Answers

SCALES = SimpleNamespace(
    names=["age", "unseen", "mass"],
    median=np.array([30.0, 0.0, 2.0]),
    span=np.array([10.0, 1.0, 2.0]),
    score_span=[20.0, 1.0, 4.0],
    observed=1.5,
)
PREDICTED = torch.tensor([[31.0, 0.0, 2.0], [37.0, 0.0, 9.0]])
TRUE = torch.tensor([[30.0, torch.nan, 3.0], [40.0, torch.nan, torch.nan]])
ANSWERS = Answers(PREDICTED, TRUE, SCALES.names)


def test_the_mean_loss_is_the_validation_error_and_skips_missing_targets():
    task = Regression(SCALES)
    expected = (1 / 10 + 1 / 2 + 3 / 10) / 3
    assert task.loss(PREDICTED, TRUE).mean() == pytest.approx(expected)
    assert task.scores(ANSWERS, testing=False) == {"mae": pytest.approx(expected)}
    assert not task.state_dict()


def test_a_test_has_its_own_unit_and_each_observed_outcomes_error():
    scores = Regression(SCALES).scores(ANSWERS, testing=True)
    assert scores == {"mae": pytest.approx((1 / 20 + 1 / 4 + 3 / 20) / 3), "mae/age": 2, "mae/mass": 1}


def test_the_report_sets_each_error_beside_the_medians(tmp_path):
    assert Regression(SCALES, "trees").report(ANSWERS, tmp_path) == {"outcome_mae": {"age": 2, "mass": 1}}
    table = pd.read_csv(tmp_path / "outcome_errors.csv")
    assert list(table) == ["outcome", "trees", "mae", "median_mae", "scaled_mae"]
    assert table.to_numpy().tolist() == [["age", 2, 2, 5, 0.1], ["mass", 1, 1, 1, 0.25]]
    assert Image.open(tmp_path / "predicted.png").format == "PNG"


def test_columns_are_named_and_leave_unknown_values_empty():
    columns = Regression(SCALES).columns(torch.tensor([[0.1, torch.nan, 2.0]]))
    assert columns == {"age": [0.1], "unseen": [None], "mass": [2.0]}
