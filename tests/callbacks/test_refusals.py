"""Each stock callback, flag and form of step gives the plain search's result, or is refused by name."""

import collections
import itertools
from types import SimpleNamespace

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning import callbacks
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset, Sampler, TensorDataset

from pstl_lightning import Greedy, InputError, ParameterSearch, Subspace, add_taps, loop
from tests.toys import QUIET, Classifier, blobs, differing, loader, mean_loss, weights_of

pytestmark = pytest.mark.filterwarnings("ignore")


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 8), nn.ReLU(), nn.Linear(8, 3))


def fit(module=None, others=(), data=None, search=None, **options):
    module = Classifier(mlp()) if module is None else module
    search = search or ParameterSearch(Subspace(steps=2, population=4))
    trainer = pl.Trainer(**QUIET | {"max_epochs": 2, "callbacks": [search, *others]} | options)
    trainer.fit(module, loader(48) if data is None else data, loader(20, seed=1))
    return module


def same(first, second):
    return all(map(torch.equal, first.parameters(), second.parameters()))


@pytest.fixture(scope="module")
def plain():
    module = fit()
    assert not same(module, mlp())
    return module


REFUSED = [
    callbacks.StochasticWeightAveraging(0.01),
    callbacks.WeightAveraging(),
    callbacks.EMAWeightAveraging(),
    callbacks.ModelPruning("l1_unstructured"),
    callbacks.BackboneFinetuning(),
    callbacks.LearningRateFinder(),
    callbacks.BatchSizeFinder(),
]
HARMLESS = {
    "DeviceStatsMonitor": lambda: callbacks.DeviceStatsMonitor(cpu_stats=False),
    "EarlyStopping": lambda: callbacks.EarlyStopping("val_loss"),
    "GradientAccumulationScheduler": lambda: callbacks.GradientAccumulationScheduler({0: 4}),
    "LambdaCallback": callbacks.LambdaCallback,
    "LearningRateMonitor": callbacks.LearningRateMonitor,
    "ModelCheckpoint": lambda: callbacks.ModelCheckpoint(monitor="val_loss"),
    "ModelSummary": callbacks.ModelSummary,
    "OnExceptionCheckpoint": lambda: callbacks.OnExceptionCheckpoint("."),
    "RichModelSummary": callbacks.RichModelSummary,
    "RichProgressBar": callbacks.RichProgressBar,
    "SpikeDetection": callbacks.SpikeDetection,
    "TQDMProgressBar": callbacks.TQDMProgressBar,
    "ThroughputMonitor": lambda: callbacks.ThroughputMonitor(lambda batch: len(batch[1])),
    "Timer": lambda: callbacks.Timer("01:00:00:00"),
}


def test_every_stock_callback_is_tried():
    bases = {"Callback", "Checkpoint", "ProgressBar", "BaseFinetuning", "BasePredictionWriter"}
    assert set(callbacks.__all__) == {*HARMLESS, *bases, *(type(callback).__name__ for callback in REFUSED)}


@pytest.mark.parametrize("callback", REFUSED, ids=lambda callback: type(callback).__name__)
def test_callbacks_that_would_spoil_the_result_are_refused(callback):
    data, module = pl.LightningDataModule.from_datasets(loader().dataset), Classifier(mlp())
    module.batch_size = 8
    with pytest.raises(InputError, match=type(callback).__name__):
        pl.Trainer(callbacks=[ParameterSearch(), callback], **QUIET).fit(module, data)


@pytest.mark.parametrize("name", HARMLESS)
def test_other_callbacks_change_nothing(name, plain, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    on = {"logger": pl.loggers.CSVLogger(tmp_path), "enable_checkpointing": True, "enable_progress_bar": True}
    assert same(fit(others=[HARMLESS[name]()], **on), plain)


@pytest.mark.parametrize(
    "flags",
    [
        {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1, "detect_anomaly": True},
        {"val_check_interval": 0.5, "num_sanity_val_steps": -1, "log_every_n_steps": 50},
        {"val_check_interval": 2, "check_val_every_n_epoch": None, "inference_mode": False},
        {"val_check_interval": "00:00:10:00", "max_time": "00:01:00:00", "profiler": "simple"},
        {"max_epochs": -1, "max_steps": 2, "min_steps": 1, "min_epochs": 1},
        {"barebones": True, "sync_batchnorm": True, "use_distributed_sampler": False},
        {"overfit_batches": 1.0, "benchmark": False},
    ],
    ids=lambda flags: next(iter(flags)),
)
def test_other_flags_change_nothing(flags, plain):
    assert same(fit(**flags), plain)


def test_reloading_and_endless_streams_are_refused(monkeypatch):
    class Endless(IterableDataset):
        def __iter__(self):
            return itertools.cycle(zip(*blobs(), strict=True))

    monkeypatch.setattr(loop, "_LONGEST_STREAM", 20)
    with pytest.raises(InputError, match="reload_dataloaders_every_n_epochs"):
        fit(reload_dataloaders_every_n_epochs=1)
    with pytest.raises(InputError, match="limit_train_batches"):
        fit(data=DataLoader(Endless(), 4))


@pytest.mark.parametrize("where", ["network", "module"])
def test_compiled_code_gives_the_uncompiled_result(where, plain):
    module = Classifier(torch.compile(mlp(), backend="eager") if where == "network" else mlp())
    module = module if where == "network" else torch.compile(module, backend="eager")
    assert same(fit(module), plain)


def test_taps_count_in_code_that_was_compiled_before_them():
    network, images = torch.compile(mlp(), backend="eager").eval(), blobs()[0]
    with torch.no_grad():
        network(images)
        fit(Classifier(add_taps(network)), search=ParameterSearch())
        tapped = fit(Classifier(add_taps(mlp())), search=ParameterSearch())
        assert tapped.network.tap_weight.any()
        torch.testing.assert_close(network(images), tapped(images))


class ByIterator(Classifier):
    def training_step(self, dataloader_iter):
        return self.loss(next(dataloader_iter)[0])


class OnlyInTraining(Classifier):
    def training_step(self, batch):
        return sum(({"loss": self.loss(batch)} if self.training else []).values())


class Penalised(Classifier):
    def training_step(self, batch):
        loss = self.loss([batch[0].requires_grad_(), batch[1]])
        return loss + torch.autograd.grad(loss, batch[0], create_graph=True)[0].square().sum()


class Adversarial(Classifier):
    automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(self.loss(batch))
        self.manual_backward(-self.loss(batch))

    def configure_optimizers(self):
        return [torch.optim.SGD(self.network[at].parameters()) for at in (1, 3)]


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        (ByIterator, "dataloader_iter"),
        (OnlyInTraining, "only in training mode"),
        (Penalised, "takes gradients"),
        (Adversarial, "several optimizers"),
    ],
)
def test_steps_that_give_no_fitness_are_refused_and_a_fitness_is_the_remedy(kind, cause, plain):
    with pytest.raises(InputError, match=cause):
        fit(kind(mlp()))
    search = ParameterSearch(Subspace(steps=2, population=4), fitness=Classifier.loss)
    module = kind(mlp())
    module.validation_step = None if kind is ByIterator else module.validation_step
    assert same(fit(module, search=search), plain)


def test_hooks_get_the_step_s_outputs_and_can_skip_a_generation():
    class Hooked(Classifier):
        def training_step(self, batch):
            return {"loss": self.loss(batch), "logits": self(batch[0])}

        def on_train_batch_start(self, batch, batch_idx):
            return -1 if self.current_epoch == 1 else None

        def on_train_batch_end(self, outputs, batch, batch_idx):
            torch.testing.assert_close(outputs["logits"], self(batch[0]))

    fit(Hooked(mlp()), search=(search := ParameterSearch(Greedy())), max_epochs=3)
    assert len(search.history) == 2


def test_counters_count_epochs_and_not_candidates(plain):
    class Counting(Classifier):
        def training_step(self, batch):
            self.steps += 1
            self.seen += len(batch[1])
            self.meter.count += 1
            self.by_size[len(batch[1])] += 1
            self.latest.append(self.steps)
            return self.loss(batch)

    module = Counting(mlp())
    module.steps, module.seen, module.meter = 0, torch.zeros(()), SimpleNamespace(count=0)
    module.by_size, module.latest = collections.Counter(), collections.deque()
    assert same(fit(module), plain)
    assert (module.steps, module.seen, module.meter.count, module.by_size) == (6, 96, 6, {16: 6})
    assert list(module.latest) == [1, 2, 3, 4, 5, 6]


def test_a_batch_that_is_an_object_is_counted_and_copied(plain):
    class Pair:
        def __init__(self, samples):
            self.images, self.labels = map(torch.stack, zip(*samples, strict=True))

    class OnPairs(Classifier):
        def loss(self, batch):
            images, labels = batch if isinstance(batch, list) else (batch.images, batch.labels)
            return F.cross_entropy(self(images.mul_(2) / 2), labels)

    assert same(fit(OnPairs(mlp()), data=DataLoader(loader(48).dataset, 16, collate_fn=Pair)), plain)


def test_a_sampler_with_a_generator_of_its_own_gives_the_same_result_when_streamed():
    class Own(Sampler):
        def __init__(self):
            self.random = torch.Generator().manual_seed(0)

        def __len__(self):
            return 30

        def __iter__(self):
            return iter(torch.randperm(60, generator=self.random)[:30].tolist())

    ends = [
        fit(
            data=DataLoader(TensorDataset(*blobs()), 10, sampler=Own()),
            search=ParameterSearch(Greedy(), cache_mb=size),
        )
        for size in (0, 100)
    ]
    assert same(*ends) and not same(ends[0], mlp())


def test_noise_never_follows_a_stale_branch():
    class Branching(Classifier):
        def loss(self, batch):
            logits = self(batch[0])
            return F.cross_entropy(logits if logits.abs().max() < 1 else logits / 3, batch[1])

    searches = [
        ParameterSearch(Subspace(steps=2, population=4), incremental=cached) for cached in (True, False)
    ]
    first, second = (weights_of(fit(Branching(mlp()), search=search)) for search in searches)
    torch.testing.assert_close(first, second)
    assert differing(first, weights_of(Classifier(mlp())))


def test_a_frozen_module_with_taps_needs_no_trainable_parameter():
    class Filtering(Classifier):
        def configure_optimizers(self):
            return torch.optim.SGD([parameter for parameter in self.parameters() if parameter.requires_grad])

    module = fit(Filtering(add_taps(mlp().requires_grad_(False))), search=ParameterSearch())
    assert mean_loss(module, loader(seed=2)) < 0.2
    assert not any(parameter.requires_grad for parameter in module.parameters())
