import math

import pandas as pd
import pytest
import torch
from sklearn import metrics

from pstl_lightning.tasks.multilabel.task import Multilabel
from pstl_lightning.tasks.task import Answers


def answers(samples=4000, seed=0, base=(-1.0, -3.0, -4.5)):
    """Return logits that are calibrated, and labels drawn from them."""
    random = torch.Generator().manual_seed(seed)
    logits = torch.tensor(base) + 1.2 * torch.randn(samples, 3, generator=random)
    return Answers(logits, torch.rand(samples, 3, generator=random) < logits.sigmoid(), ["a", "b", "c"])


def task_for(*options, names="abc"):
    task = Multilabel(*options)
    task.names = list(names)
    return task


def test_scores_agree_with_scikit_learn():
    logits, truth, _ = given = answers(500, base=(0, -1, -2))
    scores = task_for().scores(given, testing=True)
    expected = {
        "micro_f1": metrics.f1_score(truth, logits > 0, average="micro"),
        "f1": metrics.f1_score(truth, logits > 0, average="macro"),
        "exact_match": metrics.accuracy_score(truth, logits > 0),
        "auroc": metrics.roc_auc_score(truth, logits),
        "average_precision": metrics.average_precision_score(truth, logits),
        "loss": sum(metrics.log_loss(truth[:, at], logits[:, at].sigmoid()) for at in range(3)),
    }
    assert {name: float(value) for name, value in scores.items()} == pytest.approx(expected, abs=1e-5)


def test_the_threshold_for_calibrated_labels_is_half_the_best_f1():
    """Lipton, Elkan and Naryanaswamy (2014) prove that."""
    task = task_for()
    at_one_half = task.scores(answers(seed=1), testing=True)["micro_f1"]
    task.decide(answers())
    best = float(task.scores(answers(seed=1), testing=True)["micro_f1"])
    assert task.thresholds.tolist() == pytest.approx([best / 2] * 3, abs=0.04)
    assert best > at_one_half + 0.05


def test_answers_that_are_all_right_leave_the_threshold_at_a_half():
    task, truth = task_for(), answers().targets
    task.decide(Answers(20.0 * truth - 10, truth, task.names))
    assert task.thresholds.tolist() == pytest.approx([0.5] * 3, abs=1e-4)


def test_under_the_mean_f1_rare_labels_get_lower_thresholds():
    task = task_for("f1")
    task.decide(answers())
    common, _, rare = task.thresholds
    assert rare < common / 2


def test_a_label_without_an_output_is_missed_and_one_that_never_occurs_has_blanks(tmp_path):
    task = task_for(names="ab")
    targets = task.renumber(torch.tensor([[True, True], [False, True]]), torch.tensor([2, 0]), 3)
    given = Answers(torch.tensor([[3.0, -3.0], [3.0, math.nan]]), targets, ["a", "b", "=new"])
    assert task.scores(given, testing=True)["micro_f1"] == pytest.approx(4 / 5)
    task.report(given, tmp_path)
    table = pd.read_csv(tmp_path / "labels.csv", keep_default_na=False)
    assert table[["label", "f1"]].to_numpy().tolist() == [["a", "1.0"], ["b", ""], ["'=new", "0.0"]]


@pytest.mark.parametrize("weights", [None, "balanced"])
def test_the_readouts_loss_is_the_tasks(weights):
    logits, truth, _ = answers(300)
    task = task_for("micro_f1", weights)
    task.learn(lambda: truth)
    targets = task.readout_targets(truth)
    torch.testing.assert_close(targets(logits[None])[0], task.loss(logits, truth))
    assert torch.allclose(targets.constant(), torch.zeros(3), atol=1e-4) == bool(weights)


def test_a_label_called_labels_keeps_a_column_of_its_own():
    columns = task_for(names=["labels", "labels_"]).columns(torch.tensor([[0.0, 20.0]]))
    assert columns == {"labels": ["labels_"], "labels__": [0.5], "labels_": [1.0]}
