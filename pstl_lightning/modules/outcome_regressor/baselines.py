"""The health domain's baselines, from scikit-learn, on the inputs that the network gets."""

from collections import defaultdict

import numpy as np

from pstl_lightning.datamodules.health.encoders import Singles
from pstl_lightning.datamodules.health.preparation import Doubles, Scales
from pstl_lightning.errors import InputError

BASELINES = ("median", "linear", "logistic", "ridge")
PENALTIES = np.logspace(-5, 4, 37)
"""Ridge's choices, as multiples of the inputs' mean squared length."""


def predict_baseline(name: str, inputs: Singles, outcomes: Doubles, new: Singles, scales: Scales) -> Doubles:
    """Fit on ``inputs`` and ``outcomes``, skipping missing ones, and predict ``new`` in their units."""
    if name not in BASELINES:
        raise InputError(f"There is no baseline {name!r}. Choose from {', '.join(BASELINES)}.")
    predicted = np.tile(scales.median, (len(new), 1))
    if name == "median":
        return predicted
    known, asked = (values.astype(np.float64) / scales.input_gain for values in (inputs, new))
    scaled = (outcomes - scales.low) / scales.span
    # Outcomes that the same subjects have share one decomposition.
    groups = defaultdict(list)
    for column, values in enumerate(scaled.T):
        groups[np.isnan(values).tobytes()].append(column)
    for columns in groups.values():
        rows = ~np.isnan(scaled[:, columns[0]])
        fitted = _regress(name, known[rows], scaled[rows][:, columns], asked).reshape(len(new), -1)
        predicted[:, columns] = scales.low[columns] + scales.span[columns] * fitted
    return predicted


def _regress(name: str, inputs: Doubles, outcomes: Doubles, new: Doubles) -> Doubles:
    from sklearn.linear_model import LinearRegression, LogisticRegression, RidgeCV

    if name == "logistic":
        # A subject at 0.3 counts as 0.3 of a case and 0.7 of a control, and the probability predicts.
        twice = np.concatenate([inputs, inputs])
        classes = np.repeat([1, 0], len(inputs))
        model = LogisticRegression(max_iter=1000)
        chances = [model.fit(twice, classes, np.r_[y, 1 - y]).predict_proba(new)[:, 1] for y in outcomes.T]
        return np.stack(chances, axis=1)
    length = np.square(inputs).sum(1).mean()
    model = LinearRegression() if name == "linear" else RidgeCV(length * PENALTIES, alpha_per_target=True)
    return np.asarray(model.fit(inputs, outcomes).predict(new))
