"""A text backbone with the task of predicting numbers."""

from pstl_lightning.modules.texts.module import DEFAULT_BACKBONE, MAX_TOKENS, TextModule
from pstl_lightning.tasks.goals import Regressing, RegressorMetric


class TextRegressor(TextModule):
    """Predict one or more numbers from texts, or from pairs of texts. A missing number is NaN.

    Example::

        data = TextDataModule("reviews.csv", label_column="stars", split="enough")
        Trainer(callbacks=[ParameterSearch()]).fit(TextRegressor(), data)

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
        metric: What every method is selected and scored by: ``mae``, ``rmse``, ``r2``, ``pearson`` or
            ``spearman``. With several targets it is their mean, and each error is a share of its range.
    """

    wants_numbers = True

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
        metric: RegressorMetric = "mae",
    ) -> None:
        goal = Regressing(metric)
        super().__init__(
            goal, backbone, pretrained, max_tokens, prefix, pairs, learning_rates, learning_rate, taps
        )
        self.save_hyperparameters()
