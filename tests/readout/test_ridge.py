"""The closed forms give what refitting with scikit-learn gives."""

import numpy as np
import pytest
import torch
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge

from pstl_lightning.readout.ridge import Spectrum

ROWS = 30
GROUPS = [torch.arange(ROWS), torch.arange(ROWS) % 10, torch.arange(ROWS).sqrt().long()]


def drawn(columns, seed=0):
    return torch.randn(ROWS, columns, generator=torch.Generator().manual_seed(seed)) / columns**0.5


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("columns", [5, 90])
@pytest.mark.parametrize("groups", GROUPS)
def test_residuals_are_those_of_refits_without_each_group(columns, groups, intercept, weighted):
    weights = drawn(1, seed=2)[:, 0].exp() if weighted else torch.ones(ROWS)
    features, targets = drawn(columns), drawn(2, seed=1) + 3
    if intercept:
        features = features - weights @ features / weights.sum()
    spectrum = Spectrum(features, groups, intercept, weights if weighted else None)

    def refit(penalty, rows):
        given = (tensor[rows].numpy() for tensor in (features, targets, weights))
        return Ridge(penalty, fit_intercept=intercept).fit(*given)

    penalties = [0.1, 5.0]
    for found, penalty in zip(spectrum.residuals(targets, torch.tensor(penalties)), penalties, strict=True):
        for out in groups == groups.unique()[:, None]:
            predicted = refit(penalty, ~out).predict(features[out].numpy())
            np.testing.assert_allclose(found[out], targets[out].numpy() - predicted, atol=3e-3)
        weight, bias = spectrum.solve(targets, torch.full((2,), penalty))
        whole = refit(penalty, slice(None))
        np.testing.assert_allclose(weight.T, whole.coef_, atol=1e-3)
        np.testing.assert_allclose(bias, whole.intercept_, atol=1e-3)


def test_a_kernel_gives_the_residuals_of_kernel_ridge_regression():
    features, targets, groups = drawn(4), drawn(2, seed=1), GROUPS[1]
    kernel = (-torch.cdist(features, features).square()).exp()
    [found] = Spectrum(features, groups, intercept=False, kernel=kernel).residuals(
        targets, torch.tensor([0.3])
    )
    out = groups == 3
    refit = KernelRidge(0.3, kernel="rbf", gamma=1).fit(features[~out], targets[~out])
    np.testing.assert_allclose(found[out], targets[out].numpy() - refit.predict(features[out]), atol=1e-3)
