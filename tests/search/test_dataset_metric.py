"""A search on a metric of the whole data set."""

import pytest
import torch
from sklearn.metrics import f1_score, recall_score
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import classification

from pstl_lightning import DatasetMetric, Greedy, InputError, ParameterSearch, Subspace, add_taps
from tests.search.readout.test_search import fit, narrow
from tests.tapped_networks import logits
from tests.toys import Classifier, blobs, differing, weights_of

pytestmark = pytest.mark.filterwarnings("ignore")


def imbalanced(size, seed, batch_size=50):
    images, labels = blobs(size, seed, noise=6)
    kept = (labels == 0) | (torch.arange(size) // 3 % 6 == 0)
    return DataLoader(TensorDataset(images[kept], labels[kept]), batch_size, shuffle=True)


def outputs(module, batch):
    return module(batch[0]), batch[1]


def macro_f1(predictions, targets):
    return f1_score(targets, predictions.argmax(1), average="macro")


def rare_recall(predictions, targets):
    return recall_score(targets, predictions.argmax(1), labels=[2], average="macro")


def score(network):
    images, labels = imbalanced(6000, 9).dataset.tensors
    return macro_f1(logits(network, images), labels)


def searched(network, fitness=None, batch_size=50, strategy=None, **options):
    search = ParameterSearch(strategy, fitness=fitness)
    trainer, _ = fit(
        Classifier(network), imbalanced(900, 0, batch_size), imbalanced(600, 1), search, **options
    )
    return trainer, search


def test_it_beats_the_search_on_the_loss_whatever_the_batch_size_or_library():
    searched(plain := add_taps(narrow()))
    by_function = DatasetMetric(macro_f1, outputs, maximize=True)
    by_numpy = DatasetMetric(macro_f1, lambda m, b: (torch.from_numpy(m(b[0]).numpy()), b[1]), maximize=True)
    by_class = DatasetMetric(classification.MulticlassF1Score(3), outputs)
    ends = []
    for metric, batch_size in ((by_function, 50), (by_class, 7), (by_numpy, 400)):
        trainer, search = searched(network := add_taps(narrow()), metric, batch_size)
        assert score(network) > score(plain) + 0.02
        assert (
            "Shifting" in search.summary()["notes"][-1]
            and 0 < trainer.callback_metrics["held_out_metric"] < 1
        )
        ends.append(weights_of(network))
    for end in ends[1:]:
        torch.testing.assert_close(end, ends[0], atol=5e-3, rtol=1e-2)


def test_a_metric_that_no_shift_improves_leaves_the_search_on_the_loss():
    searched(plain := add_taps(narrow()))
    auroc = classification.MulticlassAUROC(3)
    by_rank = DatasetMetric(
        lambda p, t: classification.BinaryAUROC()(p[:, 0], t == 0), outputs, maximize=True
    )
    searched(network := add_taps(narrow()), by_rank)
    assert not differing(weights_of(plain), weights_of(network))
    assert DatasetMetric(auroc, outputs).maximize


@pytest.mark.parametrize("strategy", [Subspace(steps=4), Greedy()])
def test_after_steps_validation_data_judges_and_a_resume_is_exact(strategy, tmp_path):
    def make():
        torch.manual_seed(0)
        network = nn.Sequential(nn.Flatten(), nn.Linear(64, 16), nn.ReLU(), nn.Linear(16, 3))
        searched(network, max_epochs=1)
        return network

    f1 = DatasetMetric(rare_recall, outputs, maximize=True)
    searched(plain := make(), strategy=strategy, max_epochs=4)
    _, search = searched(whole := make(), f1, strategy=strategy, max_epochs=4)
    images, labels = imbalanced(600, 1).dataset.tensors
    assert search.history[-1]["metric"] == pytest.approx(rare_recall(logits(whole, images), labels))
    assert search.history[-1]["metric"] > rare_recall(logits(plain, images), labels)
    assert differing(weights_of(plain), weights_of(whole)) == {"3.bias"}

    searched(make(), f1, strategy=strategy, max_epochs=2)[0].save_checkpoint(tmp_path / "half.ckpt")
    searched(resumed := make(), f1, strategy=strategy, max_epochs=4, ckpt_path=tmp_path / "half.ckpt")
    assert not differing(weights_of(whole), weights_of(resumed))


def test_the_direction_must_be_known():
    with pytest.raises(InputError, match="maximize"):
        DatasetMetric(macro_f1, outputs)
    recall = DatasetMetric(classification.BinaryRecallAtFixedPrecision(0.9), outputs)
    assert recall.gain(torch.tensor([0.9, 0.8, 0.7, 0.1]), torch.tensor([1, 0, 1, 0])) == 0.5


def test_the_shift_reaches_a_network_that_pools_its_head_s_outputs():
    class Pooling(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = nn.Linear(64, 64), nn.Linear(64, 3)

        def forward(self, images):
            return self.head(self.body(images.flatten(1)[:, None].expand(-1, 2, -1))).mean(1)

    torch.manual_seed(0)
    searched(plain := add_taps(Pooling()))
    searched(network := add_taps(Pooling()), DatasetMetric(macro_f1, outputs, maximize=True))
    assert score(network) > score(plain) + 0.02
