"""Habits of other people's modules and loaders that a search has to live with."""

import pickle
from dataclasses import dataclass
from functools import partial

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, default_collate
from torchmetrics import SumMetric

from pstl_lightning import Greedy, ParameterSearch, Subspace
from tests.toys import QUIET, Classifier, differing, loader, mean_loss, weights_of

pytestmark = pytest.mark.filterwarnings("ignore:.*(does not have many workers|val_dataloader|LeafSpec).*")


def mlp(first=nn.Linear, last=nn.Linear):
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), first(64, 8), nn.ReLU(), last(8, 3))


def fit(module, data=None, validation=None, strategy=None, epochs=2, ckpt_path=None, **options):
    search = ParameterSearch(strategy or Subspace(steps=2, population=4, samples=64), **options)
    trainer = pl.Trainer(max_epochs=epochs, callbacks=[search], num_sanity_val_steps=0, **QUIET)
    trainer.fit(module, loader() if data is None else data, validation, ckpt_path=ckpt_path)
    assert len(search.history) == epochs
    return search, trainer


def test_the_step_runs_only_after_the_hooks_that_prepare_it():
    class Prepared(Classifier):
        def on_train_epoch_start(self):
            self.smoothing = 0.1

        def loss(self, batch):
            return F.cross_entropy(self(batch[0]), batch[1], label_smoothing=self.smoothing)

    module = Prepared(mlp())
    search, _ = fit(module)
    smoothed = mean_loss(module, loader(), partial(F.cross_entropy, label_smoothing=0.1))
    assert search.history[-1]["fitness"] == pytest.approx(smoothed, rel=1e-4)


def test_hooks_cannot_change_the_cached_batches():
    class Mixing(Classifier):
        def on_train_batch_start(self, batch, batch_idx):
            batch[0].mul_(0.5)

    module = Mixing(mlp())
    assert fit(module)[0].history[-1]["fitness"] == pytest.approx(mean_loss(module, loader()), rel=1e-4)


def test_validation_batches_are_not_augmented_and_loading_changes_no_buffer():
    class Augmenting(Classifier):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            self.norm(batch[0])
            return [batch[0] + self.trainer.training * torch.randn_like(batch[0]), batch[1]]

    module, held = Augmenting(mlp()), loader(30, seed=1)
    module.norm = nn.BatchNorm2d(1)
    search, _ = fit(module, validation=held)
    assert not module.norm.num_batches_tracked
    assert search.history[-1]["val_fitness"] == pytest.approx(mean_loss(module, held), rel=1e-4)


def test_metrics_that_the_step_leaves_alone_keep_their_state():
    class Counting(Classifier):
        def on_validation_epoch_end(self):
            self.validations.update(1)

    module = Counting(mlp())
    module.validations = SumMetric()
    fit(module, validation=loader(30, seed=1), epochs=3)
    assert module.validations.compute() == 3


def test_a_manual_step_moves_no_optimizer_and_no_schedule():
    class Manual(Classifier):
        def training_step(self, batch, batch_idx):
            self.optimizers().step(lambda: self.manual_backward(self.loss(batch)))
            self.lr_schedulers().step()

        def on_before_optimizer_step(self, optimizer):
            raise AssertionError

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=8)]

    module = Manual(mlp())
    module.automatic_optimization = False
    fit(module)
    assert module.lr_schedulers().last_epoch == 0


def test_a_loss_that_the_module_kept_can_be_pickled():
    class Keeping(Classifier):
        def loss(self, batch):
            loss = super().loss(batch)
            self.seen["loss"].append(loss.item())
            return loss

    module = Keeping(mlp())
    module.seen = {"loss": []}
    fit(module)
    assert module.seen["loss"] and pickle.loads(pickle.dumps(module.seen)) == module.seen


def test_lazy_layers_are_built_first():
    network = mlp(lambda _, width: nn.Sequential(nn.LazyLinear(width), nn.LazyBatchNorm1d()))
    assert "network.1.0.weight" in fit(Classifier(network))[0].summary()["changed"]


def test_expanded_buffers_and_sparse_or_missing_batches_are_accepted():
    class Graph(Classifier):
        def loss(self, batch):
            return F.cross_entropy(batch[2] @ self(batch[0]) * self.gain[0], batch[1])

    module = Graph(mlp())
    module.register_buffer("gain", torch.ones(3).expand(2, 3))
    batches = [None, *([x, y, torch.eye(len(y)).to_sparse()] for x, y in loader())]
    search, _ = fit(module, DataLoader(batches, None))
    assert search.history[-1]["fitness"] == pytest.approx(mean_loss(module, loader()), rel=1e-4)
    assert mean_loss(module, loader()) < mean_loss(mlp(), loader())


def test_a_frozen_dataclass_is_copied_like_any_batch():
    @dataclass(frozen=True)
    class Pair:
        labels: torch.Tensor
        images: torch.Tensor

    class Halving(Classifier):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return batch

        def loss(self, batch):
            return super().loss((2 * batch.images.div_(2), batch.labels))

    module = Halving(mlp())
    search, _ = fit(
        module, DataLoader(loader().dataset, 16, collate_fn=lambda s: Pair(*default_collate(s)[::-1]))
    )
    assert search.history[-1]["fitness"] == pytest.approx(mean_loss(module, loader()), rel=1e-4)


@pytest.mark.parametrize("incremental", [True, False])
def test_batches_may_use_different_heads(incremental):
    class Tasks(Classifier):
        def training_step(self, batch, batch_idx):
            head = self.other if batch_idx % 2 else self.network[3]
            return F.cross_entropy(head(self.network[:3](batch[0])), batch[1])

    module = Tasks(mlp())
    module.other = nn.Linear(8, 3)
    steps = Subspace(steps=2, population=4, samples=64, layers=2)
    assert "network.1.weight" in fit(module, strategy=steps, incremental=incremental)[0].summary()["changed"]
    solved = fit(module, epochs=1, incremental=incremental)[0].summary()["changed"]
    assert {"network.3.weight", "other.weight"} <= set(solved)


@pytest.mark.parametrize("strategy", [None, Greedy(population=2)])
def test_a_layer_that_is_only_logged_is_not_taken_for_the_output(strategy):
    class Probed(Classifier):
        def loss(self, batch):
            loss = super().loss(batch)
            self.log("probe", self.probe(batch[0]).mean())
            return loss

    module = Probed(mlp())
    module.network[3].weight.data *= 30
    module.probe = nn.Linear(8, 1)
    search, _ = fit(module, strategy=strategy, epochs=1)
    assert "network.3.weight" in search.history[0]["mutation"]
    assert "probe" not in search.history[0]["mutation"]


def test_a_linear_layer_may_do_its_own_product():
    class Product(nn.Linear):
        def forward(self, inputs):
            return inputs @ self.weight.T + self.bias

    plain = Classifier(mlp())
    fit(plain)
    for network in (mlp(first=Product), mlp(last=Product)):
        fit(Classifier(network))
        assert differing(weights_of(network), weights_of(mlp()))
        torch.testing.assert_close(weights_of(network), weights_of(plain.network), atol=2e-3, rtol=0)


def test_a_resumed_search_is_judged_on_the_validation_data_that_it_now_has(tmp_path):
    fit(Classifier(mlp()), validation=loader(30, seed=1))[1].save_checkpoint(tmp_path / "a.ckpt")
    module, held = Classifier(mlp()), loader(40, seed=2)
    search, _ = fit(module, validation=held, epochs=3, ckpt_path=tmp_path / "a.ckpt")
    assert search.history[-1]["val_fitness"] == pytest.approx(mean_loss(module, held), rel=1e-4)
