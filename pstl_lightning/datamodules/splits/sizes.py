"""The thesis's two splits: ``limited`` trains on 400 samples and tests on 40, and ``enough`` takes all."""

from dataclasses import dataclass

from pstl_lightning.errors import InputError, require_at_least

LIMITED_TRAIN = 400
LIMITED_TEST = 40
HELD_OUT_SHARE = 0.2


@dataclass(frozen=True)
class SplitSizes:
    """The sizes that the user asked for. A size of None takes the split's own, or as many as there are.

    ``train_size`` counts the validation samples too, of which ``val_split`` is the share or the number.
    """

    split: str
    train_size: int | None
    test_size: int | None
    val_split: int | float

    def __post_init__(self) -> None:
        if self.split not in ("limited", "enough"):
            raise InputError(f"split: choose limited or enough, not {self.split!r}.")
        require_at_least(1, train_size=self.train_size, test_size=self.test_size)
        if not (self.val_split > 0 and (self.val_split < 1 or float(self.val_split).is_integer())):
            raise InputError(f"val_split: give a share between 0 and 1 or a count, not {self.val_split}.")

    def train_count(self, available: int) -> int:
        return self.train_size or (min(LIMITED_TRAIN, available) if self.split == "limited" else available)

    def val_count(self, training: int) -> int:
        return max(1, round(self.val_split * training)) if self.val_split < 1 else int(self.val_split)

    def test_count(self, available: int) -> int:
        return self.test_size or (min(LIMITED_TEST, available) if self.split == "limited" else available)
