"""Linear readouts of fixed features, chosen by cross-validation. It works on plain CPU tensors.

Example::

    features = Features.of(inputs, groups=patients)
    fit = fit_readout(features, Classes.of(labels, 6)).best
    logits, cross_validated = fit.predict(new_inputs), fit.cross_validated
"""

from pstl_lightning.readout.evidence import Evidence
from pstl_lightning.readout.features import Block, Features
from pstl_lightning.readout.fits import Fit, Ranking
from pstl_lightning.readout.selection import fit_readout
from pstl_lightning.readout.targets import Classes, Labels, Loss, Numbers, Targets

__all__ = [
    "Block",
    "Classes",
    "Evidence",
    "Features",
    "Fit",
    "Labels",
    "Loss",
    "Numbers",
    "Ranking",
    "Targets",
    "fit_readout",
]
