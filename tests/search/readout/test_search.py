"""The search that solves for the taps and the head."""

import logging

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

from pstl_lightning import InputError, ParameterSearch, Subspace, add_taps
from pstl_lightning.networks.taps import extraction
from tests.tapped_networks import TEXT, logits
from tests.toys import QUIET, Classifier, blobs, differing, loader, mean_loss, problem_for, run, weights_of

pytestmark = pytest.mark.filterwarnings("ignore")


def narrow(outputs=3):
    """Its last layer has lost most of what the earlier ones know."""
    torch.manual_seed(0)
    layers = [nn.Linear(64, 40), nn.Tanh(), nn.Linear(40, 1), nn.Tanh(), nn.Linear(1, outputs)]
    return nn.Sequential(nn.Flatten(), *layers)


def errors(outputs, labels):
    return (outputs.argmax(1) != labels).float()


def fit(module, train, validation=None, search=None, ckpt_path=None, **options):
    search = search or ParameterSearch()
    trainer = pl.Trainer(
        **{"max_epochs": 9, "callbacks": [search], "num_sanity_val_steps": 0} | QUIET | options
    )
    trainer.fit(module, train, validation, ckpt_path=ckpt_path)
    return trainer, search


@pytest.mark.parametrize(
    "loss",
    [
        F.cross_entropy,
        errors,
        lambda out, y: F.cross_entropy(out, y, torch.tensor([1.0, 2, 5])),
        lambda out, y: F.cross_entropy(out, y, reduction="sum", label_smoothing=0.1) + 3,
        lambda out, y: F.binary_cross_entropy_with_logits(out, F.one_hot(y, 3).float()),
        lambda out, y: F.mse_loss(out, F.one_hot(y, 3).float()),
        lambda out, y: torch.tensor(np.argmax(out.numpy(), 1) != y.numpy()),
        lambda out, y: F.cross_entropy(out, y) if out.abs().max() < 1e9 else None,
    ],
)
def test_taps_recover_what_the_last_layer_lost_on_any_fitness(loss):
    tapped, plain, new = add_taps(narrow()), narrow(), loader(300, seed=2, noise=2)
    before = weights_of(tapped)
    search, outcomes = run(Subspace(), problem_for(tapped, loader(90, noise=2), loss=loss), 1)
    run(Subspace(layers=1), problem_for(plain, loader(90, noise=2)), 1)
    assert mean_loss(tapped, new, errors) < 0.12 < 0.4 < mean_loss(plain, new, errors)
    assert differing(before, weights_of(tapped)) == {"tap_weight", "tap_bias", "5.weight", "5.bias"}
    assert search.finished and outcomes[0].mutation.startswith("taps and head")


def test_probabilities_are_about_as_sure_as_they_are_right():
    network, (images, labels) = add_taps(narrow()), blobs(2000, seed=2, noise=5)
    run(Subspace(), problem_for(network, loader(300, noise=5, batch_size=100)), 1)
    sureness, guesses = logits(network, images).softmax(1).max(1)
    assert float(sureness.mean()) == pytest.approx(float((guesses == labels).float().mean()), abs=0.05)


@pytest.mark.parametrize(("scale", "offset"), [(1e-3, 0), (1, 0), (50, 1000)])
@pytest.mark.parametrize("loss", [F.mse_loss, F.l1_loss])
def test_regression_in_any_units_with_missing_outcomes(scale, offset, loss):
    inputs = torch.randn(400, 64, generator=torch.Generator().manual_seed(0))
    outcomes = offset + scale * (inputs[:, :2] + inputs[:, 2:4])
    gaps = outcomes[:300].clone()
    gaps[::30, 1] = torch.nan

    def observed(outputs, wanted):
        return (loss(outputs, wanted.nan_to_num(), reduction="none") * ~wanted.isnan()).mean(1)

    network = add_taps(narrow(2))
    run(
        Subspace(), problem_for(network, DataLoader(TensorDataset(inputs[:300], gaps), 100), loss=observed), 1
    )
    misses = (logits(network, inputs[300:]) - outcomes[300:]).abs().mean(0) / scale
    assert misses[0] < 0.02 and misses[1] < 0.25


def test_it_falls_back_on_the_last_layer_where_that_is_better():
    inputs = torch.randn(90, 64, generator=torch.Generator().manual_seed(0))
    data = DataLoader(TensorDataset(inputs, (inputs[:, 0].abs() > 0.7).long()), 30)
    network = nn.Sequential(nn.Linear(64, 2, bias=False), nn.ReLU(), nn.Linear(2, 2))
    network[0].weight.data.zero_()[:, 0] = torch.tensor([1, -1])  # The inputs themselves tell a line nothing.
    search, outcomes = run(Subspace(), problem_for(add_taps(network), data), 1)
    assert not network.tap_weight.any() and "last layer alone" in search.findings().notes[0]
    assert outcomes[0].fitness == pytest.approx(mean_loss(network, data), abs=1e-4)
    assert mean_loss(network, data, errors) < 0.05


def test_weights_that_fit_better_than_any_held_out_fit_are_kept():
    network = add_taps(narrow())
    run(Subspace(), problem_for(network, loader(300, noise=4, batch_size=100)), 1)
    before, (images, labels) = weights_of(network), blobs(30, seed=3, noise=4)
    misleading = DataLoader(TensorDataset(images, (labels + 1) % 3), 16)
    search, _ = run(Subspace(), problem_for(network, misleading, loader(60, seed=1, noise=4)), 1)
    assert not differing(before, weights_of(network)) and "kept" in search.findings().notes[-1]


def test_validation_exposes_given_weights_that_know_the_training_samples_by_heart():
    torch.manual_seed(0)
    inputs = torch.randn(900, 20)
    outcomes = inputs[:, :2] + torch.randn(900, 2)
    network = nn.Sequential(nn.Linear(20, 400), nn.ReLU(), nn.Linear(400, 2, bias=False))
    network[2].weight.data = (network[:2](inputs[:200]).detach().pinverse() @ outcomes[:200]).T
    parts = (slice(200), slice(200, 400), slice(400, None))
    train, validation, new = (DataLoader(TensorDataset(inputs[at], outcomes[at]), 100) for at in parts)
    given = mean_loss(network, new, F.mse_loss)
    run(Subspace(), problem_for(add_taps(network), train, validation, loss=F.mse_loss), 1)
    assert mean_loss(network, new, F.mse_loss) < 1.25 < given - 0.5


@pytest.mark.parametrize("seed", range(4))
def test_with_one_sample_a_class_there_is_no_evidence_for_the_taps(seed):
    torch.manual_seed(seed)
    network = add_taps(nn.Sequential(nn.Linear(64, 40), nn.Tanh(), nn.Linear(40, 30)))
    inputs, labels = torch.randn(20, 64), torch.arange(20)
    run(Subspace(), problem_for(network, DataLoader(TensorDataset(inputs, labels), 10)), 1)
    assert not network.tap_weight.any()


class Noisy(TensorDataset):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return image + 0.3 * torch.randn_like(image), label


@pytest.mark.parametrize("tapped", [True, False])
def test_the_body_runs_once_for_each_sample_and_copy_and_the_fit_stops(tapped, monkeypatch, caplog):
    network, seen = narrow().requires_grad_(False), []
    network[5].requires_grad_(True)
    network[1].register_forward_hook(lambda _, inputs, __: seen.append(len(inputs[0])))
    monkeypatch.setattr(torch.autograd, "backward", None)
    module, data = Classifier(add_taps(network) if tapped else network), DataLoader(Noisy(*blobs(400)), 10)
    with caplog.at_level(logging.INFO):
        trainer, search = fit(module, data, loader(20, seed=1), check_val_every_n_epoch=9)
    assert 2 * 400 < sum(seen) <= 2 * 400 + 2 * 20 + 10 * 10
    assert trainer.global_step == len(search.history) == 1
    assert "network.5.weight" in caplog.text and ("taps" in caplog.text) == tapped
    logged = trainer.callback_metrics
    assert float(logged["train_loss"]) == pytest.approx(search.history[0]["fitness"], rel=1e-3)
    assert float(logged["val_loss"]) == pytest.approx(search.history[0]["val_fitness"], rel=1e-2, abs=1e-4)


def test_a_finished_search_resumes_unchanged(tmp_path):
    module = Classifier(add_taps(narrow()))
    trainer, search = fit(module, loader(), max_epochs=1)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    resumed = Classifier(add_taps(narrow()))
    _, again = fit(resumed, loader(), ckpt_path=tmp_path / "last.ckpt")
    assert not differing(weights_of(module), weights_of(resumed))
    assert (again.history, again.summary()) == (search.history, search.summary())


class Texts(pl.LightningModule):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def training_step(self, batch):
        outputs = self.network(**batch[0])
        loss = F.cross_entropy(getattr(outputs, "logits", outputs), batch[1])
        self.log("train_loss", loss, on_epoch=True, on_step=False, batch_size=len(batch[1]))
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def texts(count, seed):
    """Each class draws on its own nine words."""
    random, labels = torch.Generator().manual_seed(seed), torch.arange(count) % 3
    lengths = torch.randint(3, 12, (count, 1), generator=random)
    ids = (torch.randint(1, 10, (count, 12), generator=random) + 9 * labels[:, None]) * (
        torch.arange(12) < lengths
    )
    ids[:, 0] = 29
    for own, wanted in zip(ids.split(15), labels.split(15), strict=True):
        own = own[:, own.any(0)]
        yield {"input_ids": own, "attention_mask": (own > 0).long()}, wanted


@pytest.mark.parametrize("form", [*TEXT, "frozen", "int8 first", "int8 after"])
def test_it_learns_on_transformers_that_are_frozen_or_quantised(form):
    torch.manual_seed(0)
    network = TEXT.get(form, TEXT["bert"])().requires_grad_(form != "frozen")
    network = add_taps(network) if form == "int8 after" else network
    if form.startswith("int8"):
        network = torch.ao.quantization.quantize_dynamic(network, {nn.Linear})
    trainer, search = fit(Texts(add_taps(network)), DataLoader(list(texts(120, 0)), None))
    assert (
        np.mean([errors(logits(network, **inputs), labels).mean() for inputs, labels in texts(90, 1)]) < 0.1
    )
    loss = np.mean([F.cross_entropy(logits(network, **inputs), labels) for inputs, labels in texts(120, 0)])
    assert float(trainer.callback_metrics["train_loss"]) == pytest.approx(loss, abs=2e-3)
    assert not any("embed" in name or "Norm" in name for name in search.summary()["changed"])


@pytest.mark.parametrize("how", ["copies in the data", "a weighted sampler"])
def test_repeats_do_not_vouch_for_one_another(how):
    images, labels = blobs(90, noise=1000)
    if how == "copies in the data":
        data = DataLoader(TensorDataset(images.repeat(3, 1, 1, 1), labels.repeat(3)), 30, shuffle=True)
    else:
        data = DataLoader(
            Noisy(images, labels), 30, sampler=WeightedRandomSampler(2 + (labels == 0) * 2.0, 90)
        )
    network = add_taps(nn.Sequential(nn.Flatten(), nn.Linear(64, 300), nn.Tanh(), nn.Linear(300, 3)))
    fit(Classifier(network), data)
    assert mean_loss(network, loader(300, seed=1, noise=1000)) < 1.3


def test_batches_without_a_loss_are_left_out():
    class Skipping(Classifier):
        def training_step(self, batch, batch_idx):
            return None if batch_idx == 0 else self.loss(batch) * (torch.nan if batch_idx == 2 else 1)

    for network in (add_taps(narrow()), nn.Sequential(nn.Flatten(), nn.Linear(64, 9), nn.Linear(9, 3))):
        _, search = fit(Skipping(network), loader(96))
        assert mean_loss(network, loader(seed=1), errors) < 0.1
        assert "left out" in search.summary()["notes"][0]


def test_much_data_reads_a_share_of_the_columns(monkeypatch):
    monkeypatch.setattr(extraction, "_MOST_SIDE", 50)
    network = add_taps(narrow())
    run(Subspace(), problem_for(network, loader(300, batch_size=100)), 1)
    assert 45 <= network.tap_weight.any(0).sum() <= 52
    assert mean_loss(network, loader(300, seed=1), errors) < 0.05


def test_taps_on_the_wrong_head_are_refused():
    with pytest.raises(InputError, match=r"runs after the head.*add_taps\(head="):
        fit(Classifier(add_taps(narrow(), head="1")), loader())


def test_patterns_that_match_more_than_can_move_are_refused():
    deep = nn.Sequential(nn.Flatten(), nn.Linear(64, 3), *(nn.Linear(3, 3) for _ in range(9)))
    with pytest.raises(InputError, match=r"matches 10 layers.*layers=N"):
        fit(Classifier(deep), loader(), search=ParameterSearch(parameters="*weight"))
    _, search = fit(Classifier(deep), loader(), search=ParameterSearch(parameters="network.[123].weight"))
    assert len(search.summary()["changed"]) == 3
