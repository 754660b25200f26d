"""A readout never fails in silence, and its evidence leaves out whatever belongs together."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    Subset,
    TensorDataset,
    WeightedRandomSampler,
)

from pstl_lightning import InputError, Readout, add_taps
from pstl_lightning.readout import Classes
from pstl_lightning.search.readout import solver
from tests.search.readout.test_search import Noisy, errors, fit
from tests.toys import Classifier, blobs, loader, mean_loss, problem_for, run

pytestmark = pytest.mark.filterwarnings("ignore")


def wide(classes=3):
    torch.manual_seed(0)
    return add_taps(nn.Sequential(nn.Flatten(), nn.Linear(64, 300), nn.Tanh(), nn.Linear(300, classes)))


def test_labels_that_follow_no_input_give_the_constant_answer_and_a_note():
    images, _ = blobs(200, noise=1000)
    labels, network = (torch.arange(200) % 5 == 0).long(), wide(2)
    search, _ = run(Readout(), problem_for(network, DataLoader(TensorDataset(images, labels), 50)), 1)
    shares = network(blobs(500, seed=1, noise=1000)[0]).softmax(1)[:, 1]
    assert shares.allclose(torch.tensor(0.2), atol=0.05)
    assert "best constant answer" in search.findings().notes[-1]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("classes", [2, 5])
def test_one_label_a_class_replaces_a_random_head_but_not_a_trained_one(classes, seed):
    network, new = wide(classes), loader(500, seed=9, classes=classes)
    few = loader(classes, seed, classes=classes)
    search, _ = run(Readout(), problem_for(network, few), 1)
    assert mean_loss(network, new, errors) < 0.05
    assert "not calibrated" in search.findings().notes[-1] and not search.findings().calibrated

    run(Readout(), problem_for(network, loader(200, seed=8, classes=classes)), 1)
    search, _ = run(Readout(), problem_for(network, few), 1)
    assert "were kept" in search.findings().notes[-1]


@pytest.mark.parametrize(
    ("spoil", "loss", "cause"),
    [
        (torch.nan, F.cross_entropy, "inputs are not finite"),
        (1, lambda out, y: F.cross_entropy(out, y) * torch.nan, "fitness is not finite"),
        (1, lambda out, y: F.cross_entropy(out, 0 * y - 100, reduction="sum"), "not every label is ignored"),
    ],
)
def test_where_no_fit_can_be_made_the_error_names_the_cause(spoil, loss, cause):
    images, labels = blobs()
    with pytest.raises(InputError, match=f"No fit could be made for the head 3: .*{cause}"):
        run(
            Readout(),
            problem_for(wide(), DataLoader(TensorDataset(images * spoil, labels), 20), loss=loss),
            1,
        )


def photographs(shots=5):
    """Objects whose looks say nothing of their class, each photographed several times."""
    images, labels = blobs(45, noise=1000)
    objects = torch.arange(45).repeat_interleave(shots)
    dataset = TensorDataset((images[objects] + 100 * blobs(len(objects), seed=3)[0]) / 1000, labels[objects])
    return dataset, objects


def cross_validated_error(dataset, search):
    labels = torch.stack([dataset[index][1] for index in search.evidence.ids])
    return float(errors(search.evidence.outputs, labels).mean())


@pytest.mark.parametrize(
    "wrap", [lambda own: own, lambda own: Subset(own, range(200)), lambda own: ConcatDataset([own])]
)
def test_a_plain_data_set_s_groups_are_left_out_whole(wrap):
    dataset, objects = photographs()
    _, search = fit(Classifier(wide()), DataLoader(wrap(dataset), 32, shuffle=True))
    assert cross_validated_error(dataset, search) < 0.05

    dataset.sample_groups = [f"object {number}" for number in objects.tolist()]
    _, search = fit(Classifier(wide()), DataLoader(wrap(dataset), 32, shuffle=True))
    assert cross_validated_error(dataset, search) > 0.4
    groups, of_object = search.evidence.groups, objects[search.evidence.ids]
    assert (groups[:, None] == groups).equal(of_object[:, None] == of_object)


def test_groups_that_cannot_be_followed_are_refused():
    dataset, objects = photographs()
    dataset.sample_groups = objects[1:]
    with pytest.raises(InputError, match="224 entries, and its data set 225"):
        fit(Classifier(wide()), DataLoader(dataset, 32))
    dataset.sample_groups = objects
    with pytest.raises(InputError, match="one plain DataLoader"):
        fit(Classifier(wide()), [DataLoader(dataset, 32), DataLoader(dataset, 32)])


@pytest.mark.parametrize("in_batches", [False, True])
def test_a_sampler_s_repeats_and_the_data_s_own_are_both_found(in_batches):
    images, labels = blobs(30)
    dataset = TensorDataset(images.repeat(2, 1, 1, 1), labels.repeat(2))
    dataset.sample_ids = [f"sample {index % 30}" for index in range(60)]
    sampler = WeightedRandomSampler(1.0 + (labels.repeat(2) == 0), 90)
    how = (
        {"batch_sampler": BatchSampler(sampler, 16, False)}
        if in_batches
        else {"sampler": sampler, "batch_size": 16}
    )
    evidence = fit(Classifier(wide()), DataLoader(dataset, **how))[1].evidence
    pairs = set(zip(evidence.ids, evidence.groups.tolist(), strict=True))
    assert len(pairs) == len(set(evidence.ids)) == len(evidence.groups.unique()) < len(evidence.ids)


def test_a_module_s_own_targets_spare_the_trials_unless_the_fitness_is_another(monkeypatch):
    class Telling(Classifier):
        def search_targets(self, batch):
            return Classes.of(batch[1], 3)

    class Backwards(Telling):
        def loss(self, batch):
            return F.cross_entropy(-self(batch[0]), batch[1])

    fit(Backwards(network := wide()), loader())
    assert mean_loss(network, loader(seed=1), lambda out, y: errors(-out, y)) < 0.05
    monkeypatch.setattr(solver, "find_targets", None)
    fit(Telling(network := wide()), loader())
    assert mean_loss(network, loader(seed=1), errors) < 0.05


def test_samples_that_all_look_alike_get_the_best_constant_answer():
    labels, network = (torch.arange(100) % 5 == 0).long(), wide(2)
    alike = torch.ones(100, 1, 8, 8)
    search, _ = run(Readout(), problem_for(network, DataLoader(TensorDataset(alike, labels), 50)), 1)
    assert float(network(alike[:1]).softmax(1)[0, 1]) == pytest.approx(0.2, abs=0.01)
    assert "best constant answer" in search.findings().notes[-1]


def test_samples_that_lie_densely_on_a_line_are_no_duplicates():
    inputs = torch.linspace(-1, 1, 8000)[:, None]
    data = DataLoader(TensorDataset(inputs, 3 * inputs), 2000)
    search, _ = run(Readout(), problem_for(nn.Linear(1, 1), data, loss=F.mse_loss), 1)
    assert search.head_outputs().evidence.groups.bincount().max() < 20


@pytest.mark.parametrize(("categories", "noise"), [(4, 0), (40, 0.1)])
def test_inputs_that_recur_by_nature_are_no_duplicates(categories, noise):
    torch.manual_seed(0)
    inputs, effects = F.one_hot(torch.randint(categories, (300,))).float(), torch.randn(categories, 1)
    data = DataLoader(TensorDataset(inputs, inputs @ effects + noise * torch.randn(300, 1)), 50)
    run(Readout(), problem_for(network := nn.Linear(categories, 1), data, loss=F.mse_loss), 1)
    torch.testing.assert_close(network(torch.eye(categories)), effects, atol=0.2, rtol=0)


def test_repeats_through_a_subset_and_groups_as_tensors_are_found():
    dataset = Noisy(*blobs(60))
    evidence = fit(Classifier(wide()), DataLoader(Subset(dataset, list(range(60)) * 3), 32))[1].evidence
    assert evidence.groups.tolist() == list(range(60)) * 3
    dataset.sample_groups = list(torch.arange(60) // 2)
    assert len(fit(Classifier(wide()), DataLoader(dataset, 32))[1].evidence.groups.unique()) == 30


def test_a_mask_that_only_some_batches_use_leaves_the_labels_as_they_are():
    images, labels = blobs(200, noise=3)
    labels[40::9] = -1
    data = DataLoader(TensorDataset(images, labels), 20)
    problem = problem_for(wide(), data, loss=lambda out, y: F.cross_entropy(out[y >= 0], y[y >= 0]))
    evidence = run(Readout(), problem, 1)[0].head_outputs().evidence
    assert evidence.targets.argmax(1)[labels >= 0].equal(labels[labels >= 0])


def test_a_class_that_only_validation_has_does_not_bring_the_random_head_back():
    images, labels = blobs(200, seed=1)
    labels[::10] = 3
    validation = DataLoader(TensorDataset(images, labels), 50)
    run(Readout(), problem_for(network := wide(4), loader(150), validation), 1)
    assert mean_loss(network, loader(seed=2), errors) < 0.05


def test_validation_labels_that_the_loss_refuses_leave_the_choice_to_cross_validation():
    problem = problem_for(network := wide(), loader(150), loader(seed=1, classes=6))
    run(Readout(), problem, 1)
    assert mean_loss(network, loader(seed=2), errors) < 0.05 and "cannot score" in problem.notes[0]


def test_weight_decay_in_the_loss_counts_in_the_fitness_and_is_named():
    def decayed(outputs, labels):
        return F.cross_entropy(outputs, labels) + 1e-2 * sum(
            own.square().sum() for own in network.parameters()
        )

    network = wide()
    search, [outcome] = run(Readout(), problem_for(network, loader(noise=2), loss=decayed), 1)
    assert outcome.fitness == pytest.approx(mean_loss(network, loader(noise=2), decayed), rel=1e-3)
    assert "weight decay" in search.findings().notes[-1]


def test_one_sample_a_label_is_no_evidence_against_a_fit():
    def binary(outputs, labels):
        return F.binary_cross_entropy_with_logits(outputs, F.one_hot(labels, 10).float())

    search, _ = run(Readout(), problem_for(network := wide(10), loader(10, classes=10), loss=binary), 1)
    assert mean_loss(network, loader(200, seed=1, classes=10), errors) < 0.05
    assert "two samples" in search.findings().notes[-1]
