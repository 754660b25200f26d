"""The descent finds scikit-learn's fits, and its folds leave whole groups out."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch.nn import functional as F

from pstl_lightning.readout import Classes, Labels
from pstl_lightning.readout.logistic import logistic_path
from pstl_lightning.readout.ridge import Spectrum


def centred(rows, columns):
    features = torch.randn(rows, columns, generator=torch.Generator().manual_seed(0)) / columns**0.5
    return features - features.mean(0)


def fitted(features, targets, groups=None, penalty=0.2):
    groups = torch.arange(len(features)) if groups is None else groups
    return next(logistic_path(Spectrum(features, groups), targets, targets, targets.constant(), [penalty]))


@pytest.mark.parametrize("class_weights", [None, torch.tensor([0.5, 1, 1.5])])
@pytest.mark.parametrize("columns", [5, 90])
def test_classes_get_scikit_learn_s_probabilities(columns, class_weights):
    features, labels = centred(60, columns), torch.arange(60) % 3
    fit = fitted(features, Classes.of(labels, 3, class_weights))
    by_class = None if class_weights is None else dict(enumerate(class_weights.tolist()))
    expected = (
        LogisticRegression(C=1 / 0.2, class_weight=by_class).fit(features, labels).predict_proba(features)
    )
    np.testing.assert_allclose(fit.predict(features).softmax(1), expected, atol=0.02)
    torch.testing.assert_close(fit.fitted, fit.predict(features), atol=1e-4, rtol=0)
    unseen, seen = (F.cross_entropy(own, labels, class_weights) for own in (fit.cross_validated, fit.fitted))
    assert unseen > seen + 0.05


def test_each_label_gets_the_probabilities_of_a_regression_of_its_own():
    features = centred(80, 6)
    present = (features[:, :2] + centred(80, 3)[:, :2] > torch.tensor([0, 0.6])).float()
    fit = fitted(features, Labels(present, torch.ones_like(present)))
    for own, found in zip(present.T, fit.predict(features).sigmoid().T, strict=True):
        expected = LogisticRegression(C=1 / 0.2).fit(features, own).predict_proba(features)[:, 1]
        np.testing.assert_allclose(found, expected, atol=0.02)


def test_a_group_s_cross_validated_outputs_owe_nothing_to_its_members():
    groups = torch.arange(120) // 4
    features, labels = centred(30, 200)[groups], (torch.arange(30) % 3)[groups]
    targets = Classes.of(labels, 3)
    alone, together = (fitted(features, targets, own).cross_validated for own in (None, groups))
    assert (alone.argmax(1) == labels).all()
    assert (together.argmax(1) == labels).float().mean() < 0.5
