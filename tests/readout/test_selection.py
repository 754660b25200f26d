"""One suite over every kind of target: what is chosen generalises, and its evidence is honest."""

import pytest
import torch
from torch.nn import functional as F

from pstl_lightning import InputError
from pstl_lightning.readout import Block, Classes, Features, Labels, Numbers, fit_readout

KINDS = {
    "classes": lambda signal: Classes.of(signal.argmax(1), 3),
    "labels": lambda signal: Labels((signal > 0.5).float(), torch.ones_like(signal)),
    "numbers": lambda signal: Numbers.of(100 + 20 * signal),
    "absolute": lambda signal: Numbers.of(signal / 1000, absolute=True),
}
every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


def drawn(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def task(kind, count, seed, noise=0.3):
    """The first three of twenty columns hold the signal."""
    inputs = drawn(count, 20, seed=seed)
    return inputs, kind(inputs[:, :3] + noise * drawn(count, 3, seed=seed + 100))


def loss(targets, outputs):
    return float(targets(outputs.expand(1, *targets.values.shape)).mean())


@every_kind
def test_the_cross_validated_loss_foretells_that_of_new_samples(kind):
    (inputs, targets), (new, truth) = task(kind, 400, 0), task(kind, 4000, 1)
    before = inputs.clone()
    fit = fit_readout(Features.of(inputs), targets).best
    assert loss(truth, fit.predict(new)) < 0.45 * loss(truth, truth.constant())
    assert loss(targets, fit.cross_validated) == pytest.approx(loss(truth, fit.predict(new)), rel=0.2)
    torch.testing.assert_close(fit.fitted, fit.predict(inputs), atol=1e-3, rtol=1e-3)
    assert inputs.equal(before)


@every_kind
def test_an_earlier_block_is_read_if_it_holds_the_signal_and_else_ignored(kind):
    inputs, targets = task(kind, 200, 0)
    blocks = [Block("early", 10, final=False), Block("last", 10)]
    early, last = (
        fit_readout(Features(values, blocks, torch.arange(200)), targets).best
        for values in (inputs, inputs.flip(1))
    )
    assert early.tapped and loss(targets, early.cross_validated) < 0.5 * loss(targets, targets.constant())
    assert last.weight[:10].norm() < 0.2 * last.weight[10:].norm()


@every_kind
@pytest.mark.parametrize("seed", range(3))
def test_noise_gives_no_worse_than_the_best_constant(kind, seed):
    (_, targets), (new, truth) = task(kind, 200, seed), task(kind, 4000, 9)
    fit = fit_readout(Features.of(drawn(200, 20, seed=50)), targets).best
    assert loss(truth, fit.predict(drawn(*new.shape, seed=51))) < 1.03 * loss(truth, targets.constant())


@every_kind
def test_groups_and_augmented_copies_do_not_vouch_for_one_another(kind):
    _, targets = task(kind, 40, 0)
    groups = torch.arange(120) // 3
    values = drawn(40, 300, seed=7)[groups].repeat(2, 1) + 0.1 * drawn(240, 300, seed=8)
    targets = targets.of_samples(groups)
    blind = loss(targets, targets.constant())
    assert (
        loss(targets, fit_readout(Features.of(values, torch.arange(120)), targets).best.cross_validated)
        < blind / 2
    )
    assert loss(targets, fit_readout(Features.of(values, groups), targets).best.cross_validated) > 0.9 * blind


@every_kind
def test_given_outputs_are_kept_where_they_know_more_than_the_features(kind):
    inputs, targets = task(kind, 200, 0)
    fit = fit_readout(Features.of(inputs[:, 3:], given=inputs[:, :3]), targets).best
    assert fit.trust > 0
    assert loss(targets, fit.predict(inputs[:, 3:], inputs[:, :3])) < 0.6 * loss(targets, targets.constant())


@every_kind
def test_one_sample_gives_a_finite_fit_and_no_evidence(kind):
    inputs, targets = task(kind, 1, 0)
    ranking = fit_readout(Features.of(inputs), targets)
    assert ranking.best.method in ("default", "constant") and not ranking.judges.any()
    assert ranking.best.predict(drawn(5, 20)).isfinite().all()


@pytest.mark.parametrize(("classes", "columns"), [(5, 16), (40, 16), (40, 200)])
def test_one_label_a_class_gives_about_what_the_nearest_neighbour_gives(classes, columns):
    centres, truth = drawn(classes, columns), torch.arange(2000) % classes
    noise = 0.35 * columns**0.25
    known, new = (
        centres + noise * drawn(classes, columns, seed=1),
        centres[truth] + noise * drawn(2000, columns, seed=2),
    )
    outputs = fit_readout(Features.of(known), Classes.of(torch.arange(classes), classes)).best.predict(new)
    nearest = (torch.cdist(new, known).argmin(1) == truth).float().mean()
    assert (outputs.argmax(1) == truth).float().mean() > nearest - 0.03
    assert F.cross_entropy(outputs, truth) < torch.tensor(classes).log()


def test_samples_count_by_their_weights():
    inputs = drawn(300, 4)
    trusted = torch.arange(300)[:, None] < 150
    values = torch.where(trusted, inputs[:, :1], -inputs[:, :1])
    fit = fit_readout(Features.of(inputs), Numbers.of(values, torch.where(trusted, 9.0, 1.0))).best
    assert float(fit.weight[0]) == pytest.approx(0.8, abs=0.08)


def test_missing_numbers_do_not_shrink_a_fit():
    inputs = drawn(300, 6)
    values = inputs[:, :2].clone()
    values[::2, 1] = torch.nan
    fit = fit_readout(Features.of(inputs), Numbers.of(values)).best
    torch.testing.assert_close(fit.weight, torch.eye(6, 2), atol=0.02, rtol=0)


def test_a_sample_without_a_label_is_refused():
    with pytest.raises(InputError, match="all have a label"):
        fit_readout(Features.of(drawn(2, 3)), Numbers.of(torch.tensor([[1.0], [torch.nan]])))
