import pytest
import torch
from scipy import stats
from sklearn import metrics

from pstl_lightning.errors import InputError
from pstl_lightning.tasks.regression.standardised import StandardisedRegression
from pstl_lightning.tasks.task import Answers


def trained(targets, names="ab"):
    task = StandardisedRegression()
    task.names = list(names)
    task.learn(lambda: targets)
    return task


def test_one_target_is_scored_in_its_own_units_as_scikit_learn_and_scipy_do():
    true, noise = 100 + 20 * torch.randn(2, 50, 1, generator=torch.Generator().manual_seed(0)).round()
    predicted = (true + noise) / 2
    scores = trained(true, "a").scores(Answers(predicted, true, ["a"]), testing=True)
    pair = true[:, 0].numpy(), predicted[:, 0].numpy()
    expected = {
        "mae": metrics.mean_absolute_error(*pair),
        "rmse": metrics.mean_squared_error(*pair) ** 0.5,
        "r2": metrics.r2_score(*pair),
        "pearson": stats.pearsonr(*pair).statistic,
        "spearman": stats.spearmanr(*pair).statistic,
    }
    assert {name: float(scores[name]) for name in expected} == pytest.approx(expected, rel=1e-5)


def test_the_readouts_loss_on_the_heads_outputs_is_the_tasks():
    targets = torch.tensor([[1000.0, 0.1], [3000.0, torch.nan], [1500.0, 0.4]])
    task, outputs = trained(targets), torch.tensor([[0.0, 1.0], [2.0, -1.0], [0.5, 0.5]])
    assert task(torch.zeros(1, 2))[0, 0] == 1500
    torch.testing.assert_close(
        task.readout_targets(targets)(outputs[None])[0], task.loss(task(outputs), targets)
    )


def test_a_kept_output_means_the_same_on_other_data_and_a_new_one_starts_at_its_median():
    task = trained(torch.tensor([[1.0, 10.0], [2.0, 30.0], [3.0, 50.0]]))
    before = task(torch.ones(1, 2))[0, 1]
    task.keep_outputs([1, None])
    task.names = ["b", "c"]
    task.learn(lambda: torch.tensor([[500.0, 7.0], [600.0, 8.0], [900.0, 9.0]]))
    assert task(torch.tensor([[1.0, 0.0]])).tolist() == [[before, 8]]


def test_a_target_that_no_training_sample_has_is_refused():
    with pytest.raises(InputError, match="number for 'b'"):
        trained(torch.tensor([[1.0, torch.nan], [2.0, torch.nan]]))
