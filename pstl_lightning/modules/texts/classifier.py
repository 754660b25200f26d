"""A text backbone with the task of giving each text one class, or several labels."""

from typing import Literal

from pstl_lightning.modules.texts.module import DEFAULT_BACKBONE, MAX_TOKENS, TextModule
from pstl_lightning.tasks.goals import ClassifierMetric, Classifying


class TextClassifier(TextModule):
    """Classify texts, or pairs of texts. The classes come from the data.

    Example::

        model = TextClassifier(metric="f1")
        Trainer(callbacks=[ParameterSearch()]).fit(model, TextDataModule("reviews.csv", split="enough"))
        logits = model.eval()(["A fine film."])

    Args:
        backbone: A model on the Hugging Face hub, or a folder that holds one: an encoder, a
            sentence-transformers model or a decoder.
        pretrained: Start from its published weights.
        max_tokens: The most tokens that are read of a text or a pair. What does not fit the backbone at once
            is read in windows.
        prefix: What is put before each text. Default: what the backbone asks for, such as ``query: ``.
        pairs: Read pairs of texts. A ``TextDataModule`` with two text columns sets this by itself.
        learning_rates: Peak rates to try on the target; the one that validates best is kept. Default: 2e-5
            and 1e-4, or for random weights 3e-4, 1e-3 and 3e-3.
        learning_rate: The rate for the source and in your own Trainer. Default: the middle one of
            ``learning_rates``. Given alone, it is also the only rate tried on the target.
        taps: Let the search read every layer. False keeps the bare architecture.
        classes: Class names or their number, to build the network at once instead of from the data.
        metric: What every method is selected and scored by, and what the search follows: ``accuracy``, or the
            mean over classes of ``f1``, ``auroc`` or recall (``balanced_accuracy``). With several labels,
            ``micro_f1`` takes the place of ``accuracy``, beside ``f1``, ``auroc``, ``average_precision`` and
            ``exact_match``.
        class_weights: ``balanced`` makes each class count the same in every method's loss, however rare.
    """

    def __init__(
        self,
        backbone: str = DEFAULT_BACKBONE,
        pretrained: bool = True,
        max_tokens: int = MAX_TOKENS,
        prefix: str | None = None,
        pairs: bool = False,
        learning_rates: list[float] | None = None,
        learning_rate: float | None = None,
        taps: bool = True,
        classes: int | list[str] | None = None,
        metric: ClassifierMetric = "accuracy",
        class_weights: Literal["balanced"] | None = None,
    ) -> None:
        goal = Classifying(metric, class_weights)
        super().__init__(
            goal, backbone, pretrained, max_tokens, prefix, pairs, learning_rates, learning_rate, taps
        )
        self.save_hyperparameters(ignore="classes")
        if classes:
            self.set_outputs([str(n) for n in range(classes)] if isinstance(classes, int) else classes)

    @property
    def classes(self) -> list[str]:
        """The names of the outputs. It is empty until the network is built."""
        return self.task.names
