"""What every strategy promises inside a stock Trainer."""

import csv
import signal

import lightning.pytorch
import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from torchmetrics.classification import MulticlassAccuracy

from pstl_lightning import Greedy, InputError, ParameterSearch, Subspace
from tests.toys import QUIET, Classifier, blobs, classifier, cnn, differing, loader, mean_loss, weights_of

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(does not have many workers|no `val_dataloader`|LeafSpec).*"
)


@pytest.fixture(params=[Greedy(), Subspace(steps=2, population=8, samples=120)], ids=["Greedy", "Subspace"])
def strategy(request):
    return request.param


def fit(module, search, epochs=5, data=None, callbacks=(), package=pl, ckpt_path=None, **options):
    trainer = package.Trainer(max_epochs=epochs, callbacks=[search, *callbacks], **QUIET | options)
    data = loader(shuffle=True) if data is None else data
    trainer.fit(module, data, loader(30, seed=1), ckpt_path=ckpt_path, weights_only=True)
    return trainer


def test_it_lowers_the_loss_without_gradients_or_changes_to_buffers_and_modes(strategy, monkeypatch):
    class Counting(Classifier):
        def loss(self, batch):
            self.calls += self.trainer.training
            return super().loss(batch)

    monkeypatch.setattr(torch.autograd, "backward", None)
    module = Counting()
    module.register_buffer("calls", torch.zeros(()))
    before, loss = weights_of(module), mean_loss(module, loader())
    trainer = fit(module.train(), ParameterSearch(strategy))
    assert all(child.training for child in module.modules())
    assert mean_loss(module, loader()) < loss
    assert all(parameter.grad is None for parameter in module.parameters())
    assert not differing(before, weights_of(module)) & dict(module.named_buffers()).keys()
    assert trainer.global_step == trainer.current_epoch == 5


def test_it_runs_in_inference_mode(strategy):
    module = Classifier()
    loss = mean_loss(module, loader())
    with torch.inference_mode():
        fit(module, ParameterSearch(strategy))
    assert mean_loss(module, loader()) < loss


def test_both_lightning_packages_give_the_same_weights(strategy):
    ours, theirs = Classifier(), classifier(lightning.pytorch.LightningModule)()
    assert isinstance(ParameterSearch(), lightning.pytorch.Callback)
    fit(ours, ParameterSearch(strategy))
    fit(theirs, ParameterSearch(strategy), package=lightning.pytorch)
    assert differing(weights_of(ours), weights_of(Classifier()))
    assert not differing(weights_of(ours), weights_of(theirs))


def test_loggers_bar_and_checkpoints_see_every_generation(strategy, tmp_path, capsys):
    module, search = Classifier(), ParameterSearch(strategy)
    saver = pl.callbacks.ModelCheckpoint(tmp_path, monitor="val_loss", save_top_k=-1)
    logger = pl.loggers.CSVLogger(tmp_path, "", "")
    callbacks = [saver, pl.callbacks.TQDMProgressBar()]
    trainer = fit(
        module, search, 3, None, callbacks, logger=logger, enable_checkpointing=True, enable_progress_bar=True
    )
    rows = list(csv.DictReader((tmp_path / "metrics.csv").read_text().splitlines()))
    for column in ("fitness", "train_loss"):
        logged = [float(row[column]) for row in rows if row[column]]
        assert logged == pytest.approx([entry["fitness"] for entry in search.history], rel=1e-4)
    assert [row["step"] for row in rows if row["val_loss"]] == ["0", "1", "2"]
    assert len(list(tmp_path.glob("*.ckpt"))) == 3
    assert float(trainer.callback_metrics["train_loss"]) == pytest.approx(
        mean_loss(module, loader()), rel=1e-4
    )
    assert "fitness=" in capsys.readouterr().out


def test_early_stopping_and_max_steps_end_it(strategy):
    stopper = pl.callbacks.EarlyStopping("val_loss", min_delta=9, patience=2)
    assert fit(Classifier(), ParameterSearch(strategy), 50, callbacks=[stopper]).global_step == 3
    assert fit(Classifier(), ParameterSearch(strategy), 50, max_steps=2).global_step == 2


def test_only_matching_unfrozen_parameters_change(strategy):
    module = Classifier()
    module.network[8].bias.requires_grad_(False)
    before = weights_of(module)
    fit(module, ParameterSearch(strategy, parameters=["network.8", "*.10.weight"]))
    assert set() < differing(before, weights_of(module)) <= {"network.8.weight", "network.10.weight"}


def test_a_pattern_that_matches_nothing_is_refused_with_the_names_to_use():
    with pytest.raises(InputError, match=r"'haed\*' matches no parameter.*network.10.weight"):
        fit(Classifier(), ParameterSearch(parameters=["network.*", "haed*"]))


class Everyday(pl.LightningModule):
    """Dict batches changed in place, metrics, a scheduler, and outputs collected for the epoch's end."""

    def __init__(self):
        super().__init__()
        self.network, self.accuracy, self.outputs, self.epochs = (
            cnn(),
            MulticlassAccuracy(3, average="micro"),
            [],
            [],
        )

    def training_step(self, batch):
        batch["image"] /= 2
        labels = batch.pop("label")
        logits = self.network(batch["image"] * 2)
        loss = F.cross_entropy(logits, labels)
        self.accuracy(logits, labels)
        self.log_dict({"accuracy": self.accuracy, "loss": loss.item()}, on_epoch=True, on_step=False)
        self.outputs.append(loss)
        return {"loss": loss}

    def on_train_epoch_end(self):
        self.epochs.append(len(self.outputs))
        self.outputs.clear()

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters())
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "absent"}}


def test_an_everyday_module_reports_on_the_winner_alone(strategy):
    images, labels = blobs()
    samples = [
        {"name": "a", "image": image, "label": label} for image, label in zip(images, labels, strict=True)
    ]
    module, search = Everyday(), ParameterSearch(strategy)
    trainer = pl.Trainer(max_epochs=4, callbacks=[search], **QUIET)
    trainer.fit(module, DataLoader(samples, 16))
    accuracy = mean_loss(module.network, loader(), lambda logits, labels: logits.argmax(1) == labels)
    assert float(trainer.callback_metrics["accuracy"]) == pytest.approx(accuracy)
    assert search.history[-1]["fitness"] == pytest.approx(mean_loss(module.network, loader()), rel=1e-4)
    assert module.epochs == [4] * 4
    assert not any("whole" in note for note in search.summary()["notes"])


def test_manual_optimization_is_searched_too(strategy):
    class Manual(Classifier):
        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad()
            self.manual_backward(self.loss(batch))
            self.optimizers().step()

    module, automatic = Manual(), Classifier()
    module.automatic_optimization = False
    assert fit(module, ParameterSearch(strategy)).global_step == 5
    fit(automatic, ParameterSearch(strategy))
    assert not differing(weights_of(module), weights_of(automatic))


def test_a_loss_with_a_schedule_is_scored_as_it_is_now(strategy):
    class Scheduled(Classifier):
        def loss(self, batch):
            return F.cross_entropy(self(batch[0]), batch[1], label_smoothing=0.5 * (self.current_epoch >= 2))

    module, search = Scheduled(), ParameterSearch(strategy)
    fit(module, search)
    expected = mean_loss(module, loader(), lambda *pair: F.cross_entropy(*pair, label_smoothing=0.5))
    assert search.history[-1]["fitness"] == pytest.approx(expected, rel=1e-4)


def test_streams_batch_limits_and_several_loaders_are_read(strategy):
    class Stream(IterableDataset):
        def __iter__(self):
            return zip(*blobs(), strict=True)

    class Paired(Classifier):
        def training_step(self, batch, batch_idx):
            return self.loss(batch["a"]) + self.loss(batch["b"])

    cases = [
        (Classifier(), DataLoader(Stream(), 16), {}, 60, 1),
        (Classifier(), loader(), {"limit_train_batches": 2}, 32, 1),
        (Paired(), {"a": loader(), "b": loader()}, {}, 60, 2),
    ]
    for module, data, options, size, times in cases:
        search = ParameterSearch(strategy)
        fit(module, search, 2, data, **options)
        seen = DataLoader(TensorDataset(*(tensor[:size] for tensor in blobs())))
        assert search.history[-1]["fitness"] == pytest.approx(times * mean_loss(module, seen), rel=1e-4)


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
def test_other_precisions_improve_the_loss(strategy, precision):
    module, search = Classifier(), ParameterSearch(strategy)
    loss = mean_loss(module, loader())
    fit(module, search, precision=precision)
    assert mean_loss(module.float(), loader()) < loss
    assert search.history[-1]["fitness"] == pytest.approx(mean_loss(module, loader()), abs=0.03)


def test_absent_connections_stay_absent(strategy):
    class Sparse(nn.Linear):
        def forward(self, inputs):
            return F.linear(inputs, self.weight * self.weight_mask, self.bias)

    module = Classifier(nn.Sequential(nn.Flatten(), Sparse(64, 12), nn.ReLU(), nn.Linear(12, 3)))
    layer = module.network[1]
    layer.register_buffer("weight_mask", (torch.rand(12, 64) < 0.7).float())
    before = layer.weight.data.mul_(layer.weight_mask).clone()
    fit(module, ParameterSearch(strategy))
    assert not layer.weight.equal(before)
    assert not layer.weight[layer.weight_mask == 0].any()


class Noisy(TensorDataset):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return image + 0.3 * torch.randn_like(image), label


class Stopper(pl.Callback):
    def on_train_epoch_end(self, trainer, pl_module):
        trainer.should_stop = trainer.current_epoch == 2


@pytest.mark.parametrize(
    "how", ["epoch end", "batch end", "stopped early", "ctrl-c", "exception", "same trainer"]
)
def test_a_resumed_search_ends_bit_for_bit_like_an_unbroken_one(strategy, how, tmp_path):
    class Interrupted(Classifier):
        def training_step(self, batch, batch_idx):
            if self.armed and self.current_epoch == 2 and batch_idx == 2:
                self.armed = False
                signal.raise_signal(signal.SIGINT)
                if how == "exception":
                    signal.raise_signal(signal.SIGINT)
            return super().training_step(batch, batch_idx)

    def attempt(epochs, armed=False, **options):
        module, data = Interrupted(), DataLoader(Noisy(*blobs()), 16, shuffle=True)
        module.armed = armed
        torch.seed()
        search = ParameterSearch(strategy, incremental=how != "exception")
        return module, search, fit(module, search, epochs, data, **options)

    unbroken, expected, _ = attempt(6)
    path = tmp_path / "last.ckpt"
    if how == "same trainer":
        resumed, search, trainer = attempt(3)
        trainer.fit_loop.max_epochs = 6
        trainer.fit(resumed, trainer.train_dataloader, loader(30, seed=1))
    else:
        if how == "stopped early":
            attempt(6, callbacks=[Stopper()])[2].save_checkpoint(path)
        elif how in ("ctrl-c", "exception"):
            with pytest.raises(SystemExit):
                attempt(
                    6,
                    True,
                    callbacks=[pl.callbacks.OnExceptionCheckpoint(tmp_path, "last")],
                    enable_checkpointing=True,
                    default_root_dir=tmp_path,
                )
        else:
            saver = pl.callbacks.ModelCheckpoint(
                tmp_path, "last", every_n_train_steps=3 if how == "batch end" else None
            )
            attempt(3, callbacks=[saver], enable_checkpointing=True)
        resumed, search, trainer = attempt(6, ckpt_path=path)
    assert trainer.global_step == trainer.current_epoch == 6
    assert search.history == expected.history
    assert not differing(weights_of(resumed), weights_of(unbroken))


def test_another_search_s_checkpoint_is_refused_and_a_trained_one_starts_a_search(tmp_path):
    fit(Classifier(), ParameterSearch(Greedy()), 1).save_checkpoint(tmp_path / "search.ckpt")
    with pytest.raises(InputError, match="population=10, and this one 4"):
        fit(Classifier(), ParameterSearch(Greedy(population=4)), ckpt_path=tmp_path / "search.ckpt")
    fit(Classifier(), pl.Callback(), 3).save_checkpoint(tmp_path / "trained.ckpt")
    search = ParameterSearch(Greedy())
    fit(Classifier(), search, 2, ckpt_path=tmp_path / "trained.ckpt")
    assert len(search.history) == 2


def test_a_step_that_returns_no_loss_is_told_the_remedy():
    module = Classifier()
    module.training_step = lambda batch, batch_idx: None
    with pytest.raises(InputError, match="Return the loss"):
        fit(module, ParameterSearch())
