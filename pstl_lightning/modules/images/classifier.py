"""An image backbone with the task of giving each image one class, or several labels."""

from typing import Literal

from pstl_lightning.modules.images.module import ImageModule
from pstl_lightning.tasks.goals import ClassifierMetric, Classifying


class ImageClassifier(ImageModule):
    """Classify ``(images, labels)`` batches, with images in 0..1. The classes come from the data.

    So does the task: one class for each image, or any number of labels.

    Example::

        model = ImageClassifier("timm/resnet18.a1_in1k", metric="f1")
        Trainer(max_epochs=25, callbacks=[ParameterSearch()]).fit(model, ImageFolderDataModule("photos"))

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
        classes: Class names or their number, to build the network at once instead of from the data.
        taps: Let the search read every layer. False keeps the bare architecture. Default: true for timm and
            torchvision networks that end in a linear layer.
        metric: What every method is selected and scored by, and what the search follows: ``accuracy``, or the
            mean over classes of ``f1``, ``auroc`` or recall (``balanced_accuracy``). With several labels,
            ``micro_f1`` takes the place of ``accuracy``, beside ``f1``, ``auroc``, ``average_precision`` and
            ``exact_match``.
        class_weights: ``balanced`` makes each class count the same in every method's loss, however rare.
    """

    def __init__(
        self,
        backbone: str = "cifarnet",
        pretrained: bool | None = None,
        image_size: int | None = None,
        learning_rates: list[float] | None = None,
        learning_rate: float | None = None,
        transfer: Literal["all", "convolutions"] = "all",
        classes: int | list[str] | None = None,
        taps: bool | None = None,
        metric: ClassifierMetric = "accuracy",
        class_weights: Literal["balanced"] | None = None,
    ) -> None:
        goal = Classifying(metric, class_weights)
        super().__init__(
            goal, backbone, pretrained, image_size, learning_rates, learning_rate, transfer, taps
        )
        self.save_hyperparameters(ignore="classes")
        if classes:
            self.set_outputs([str(n) for n in range(classes)] if isinstance(classes, int) else classes)

    @property
    def classes(self) -> list[str]:
        """The names of the outputs. It is empty until the network is built."""
        return self.task.names
