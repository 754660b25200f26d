"""The task follows from the data, whatever the weights learnt before and whoever made the loader."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from pstl_lightning import ArrayDataModule, ImageClassifier, ImageRegressor, InputError, ParameterSearch
from pstl_lightning.tasks.multilabel.task import Multilabel
from tests.image_samples import array_data, quiet_trainer

NAMES = ["cat", "ant", "owl"]


def rows(count=80):
    """Return pictures with any of three bright rows, and which each has."""
    random = np.random.default_rng(0)
    present = random.random((count, 3)) < 0.3
    images = random.integers(0, 60, (count, 8, 8, 3), dtype=np.uint8)
    images[:, 1:6:2] += (180 * present[:, :, None, None]).astype(np.uint8)
    return images, present


@pytest.fixture
def data(tmp_path):
    images, present = rows()
    np.savez(tmp_path / "rows.npz", images=images, labels=present, classes=NAMES)
    return ArrayDataModule(tmp_path / "rows.npz", augment=0)


def test_a_classifier_keeps_the_outputs_that_it_knows_and_starts_a_new_label_at_its_share(tmp_path, data):
    module = ImageClassifier(image_size=8)
    module.adapt_to(array_data(tmp_path))
    images = torch.rand(4, 3, 8, 8)
    before = module(images)
    module.adapt_to(data)
    assert (module.task.kind, module.metric) == ("multilabel", "micro_f1")
    torch.testing.assert_close(module(images)[:, :2], before[:, [2, 0]])
    share = data.train_dataloader().dataset.targets[:, 2].float().mean()
    assert module.network.head.bias[2].item() == pytest.approx(share.logit().item(), abs=1e-5)


def test_a_regressor_takes_a_classifiers_features_and_none_of_its_outputs(tmp_path, data):
    source = ImageClassifier(image_size=8)
    source.adapt_to(array_data(tmp_path))
    module = ImageRegressor(image_size=8)
    module.import_weights(*source.export_weights())
    module.adapt_to(data)
    assert (module.task.kind, module.task.names) == ("regression", NAMES)
    assert torch.equal(module.network.conv1.weight, source.network.conv1.weight)
    assert not torch.equal(module.network.head.weight[0], source.network.head.weight[2])


def test_a_metric_that_the_task_lacks_is_refused(tmp_path, data):
    with pytest.raises(InputError, match=r"several labels.*micro_f1.*'balanced_accuracy'"):
        ImageClassifier(metric="balanced_accuracy").adapt_to(data)
    with pytest.raises(InputError, match=r"one class.*'micro_f1'"):
        ImageClassifier(metric="micro_f1").adapt_to(array_data(tmp_path))


def test_a_search_sets_thresholds_from_the_training_samples_and_training_from_validation(data, monkeypatch):
    counts = []
    monkeypatch.setattr(Multilabel, "decide", lambda _, answers: counts.append(len(answers.outputs)))
    for method, callbacks, part in (("search", [ParameterSearch()], "train"), ("finetune", [], "val")):
        module = ImageClassifier(image_size=8, taps=True)
        quiet_trainer(callbacks=callbacks).fit(module, data)
        module.end_method(method, data)
        assert counts == [len(getattr(data.indices, part))]
        counts.clear()


@pytest.mark.parametrize("task", ["labels", "number"])
def test_a_loader_of_ones_own_serves(task):
    images, present = map(torch.from_numpy, rows())
    targets = present.float() if task == "labels" else 100.0 * present[:, 0]
    loader = DataLoader(TensorDataset(images.permute(0, 3, 1, 2) / 255, targets), batch_size=16)
    options = {"image_size": 8, "taps": True}
    module = ImageClassifier(metric="micro_f1", **options) if task == "labels" else ImageRegressor(**options)
    trainer = quiet_trainer(callbacks=[ParameterSearch()])
    trainer.fit(module, loader)
    [scores] = trainer.test(module, loader, verbose=False)
    assert scores["test_micro_f1"] > 0.95 if task == "labels" else scores["test_mae"] < 10
