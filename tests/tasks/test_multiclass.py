import numpy as np
import pytest
import torch
from sklearn import metrics
from torch.nn import functional as F

from pstl_lightning.tasks.multiclass.task import Multiclass
from pstl_lightning.tasks.task import Answers

REFERENCE = {
    "accuracy": lambda truth, chances: metrics.accuracy_score(truth, chances.argmax(1)),
    "f1": lambda truth, chances: metrics.f1_score(truth, chances.argmax(1), average="macro"),
    "balanced_accuracy": lambda truth, chances: metrics.balanced_accuracy_score(truth, chances.argmax(1)),
    "auroc": lambda truth, chances: np.mean(
        [metrics.roc_auc_score(truth == label, chances[:, label]) for label in truth.unique()]
    ),
}


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
@pytest.mark.parametrize("name", REFERENCE)
def test_a_metric_is_that_of_the_classes_that_occur(name):
    torch.manual_seed(0)
    truth = torch.tensor([0] * 30 + [1] * 8 + [3] * 3)
    logits = 10 * (torch.randn(41, 4) + F.one_hot(truth))
    task = Multiclass(name)
    task.names = list("abcd")

    scores = task.scores(Answers(logits, truth, task.names), testing=False)
    expected = REFERENCE[name](truth, logits.double().softmax(1))
    assert scores[name] == pytest.approx(expected) and 0 < expected - scores["score"] < 1 / 41
    if name != "accuracy":
        assert task.followed_metric()(logits, truth) == pytest.approx(expected)


def test_a_class_without_an_output_is_wrong_and_adds_no_loss():
    logits = torch.tensor([[2.0, 0.0], [0.0, 1.0], [3.0, 0.0]])
    scores = Multiclass().scores(Answers(logits, torch.arange(3), list("abc")), testing=True)
    assert scores["accuracy"] == pytest.approx(2 / 3)
    assert scores["loss"] == pytest.approx(metrics.log_loss([0, 1], logits[:2].softmax(1)))
