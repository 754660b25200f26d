"""An image backbone with the task of predicting numbers."""

from typing import Literal

from pstl_lightning.modules.images.module import ImageModule
from pstl_lightning.tasks.goals import Regressing, RegressorMetric


class ImageRegressor(ImageModule):
    """Predict one or more numbers from ``(images, numbers)`` batches. A missing number is NaN.

    Example::

        data = ImageFolderDataModule("smears", label_column="platelets")
        Trainer(callbacks=[ParameterSearch()]).fit(ImageRegressor("timm/resnet18.a1_in1k"), data)

    Args:
        backbone: ``cifarnet``, ``stochasticnet``, ``timm/NAME`` or ``torchvision/NAME``.
        pretrained: Start from the library's published weights. Default: true for timm and torchvision.
        image_size: Height and width that the network reads. Default: its own, with its own cropping.
        learning_rates: Peak rates to try on the target; the one that validates best is kept. Default: 3e-4,
            1e-3 and 3e-3. For pretrained weights, 7e-4 and 2e-3 with BatchNorm, or else 2e-5 and 1e-4.
        learning_rate: The rate for the source and in your own Trainer. Default: the middle one of
            ``learning_rates``. Given alone, it is also the only rate tried on the target.
        transfer: ``all`` adapts every layer. ``convolutions`` freezes the source's convolutions, and
            ``finetune`` then trains newly drawn dense layers on them.
        taps: Let the search read every layer. False keeps the bare architecture. Default: true for timm and
            torchvision networks that end in a linear layer.
        metric: What every method is selected and scored by: ``mae``, ``rmse``, ``r2``, ``pearson`` or
            ``spearman``. With several targets it is their mean, and each error is a share of its range.
    """

    wants_numbers = True

    def __init__(
        self,
        backbone: str = "cifarnet",
        pretrained: bool | None = None,
        image_size: int | None = None,
        learning_rates: list[float] | None = None,
        learning_rate: float | None = None,
        transfer: Literal["all", "convolutions"] = "all",
        taps: bool | None = None,
        metric: RegressorMetric = "mae",
    ) -> None:
        super().__init__(
            Regressing(metric),
            backbone,
            pretrained,
            image_size,
            learning_rates,
            learning_rate,
            transfer,
            taps,
        )
        self.save_hyperparameters()
