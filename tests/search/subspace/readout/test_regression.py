"""The closed forms give what refitting with scikit-learn gives."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression, Ridge
from torch.nn import functional as F

from pstl_lightning.search.subspace.readout.regression import Spectrum


def centred(rows, columns):
    features = torch.randn(rows, columns, generator=torch.Generator().manual_seed(0)) / columns**0.5
    return features - features.mean(0)


@pytest.mark.parametrize("columns", [5, 90])
@pytest.mark.parametrize("groups", [torch.arange(30), torch.arange(30) % 10, torch.arange(30).sqrt().long()])
def test_leave_one_out_residuals_are_those_of_refits_without_each_group(columns, groups):
    features, targets = centred(30, columns), centred(30, 2) + 3
    spectrum = Spectrum(features, groups, intercept=True)
    residuals = spectrum.residuals(targets, torch.tensor([0.1, 5.0]))
    for found, penalty in zip(residuals, (0.1, 5.0), strict=True):
        for group in groups.unique():
            out = groups == group
            predicted = (
                Ridge(penalty)
                .fit(features[~out].numpy(), targets[~out].numpy())
                .predict(features[out].numpy())
            )
            np.testing.assert_allclose(found[out], targets[out].numpy() - predicted, atol=2e-3)
        weight, bias = spectrum.ridge(targets, torch.full((2,), penalty))
        whole = Ridge(penalty).fit(features.numpy(), targets.numpy())
        np.testing.assert_allclose(weight.T, whole.coef_, atol=1e-3)
        np.testing.assert_allclose(bias, whole.intercept_, atol=1e-3)


@pytest.mark.parametrize("columns", [5, 90])
def test_logistic_regression_finds_scikit_learn_s_probabilities(columns):
    features, labels = centred(60, columns), torch.arange(60) % 3
    fit = Spectrum(features, torch.arange(60), intercept=True).logistic(F.one_hot(labels).float(), 60)[0]
    expected = (
        LogisticRegression(C=1 / 0.3).fit(features.numpy(), labels.numpy()).predict_proba(features.numpy())
    )
    np.testing.assert_allclose((features @ fit.weight + fit.bias).softmax(1), expected, atol=0.02)
    assert F.cross_entropy(fit.held_out, labels) > np.log(3) > F.cross_entropy(fit.outputs, labels)
