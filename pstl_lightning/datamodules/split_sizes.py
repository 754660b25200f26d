"""The thesis's two splits: ``limited`` trains on 400 samples and tests on 40, and ``enough`` takes all."""

from dataclasses import dataclass

from pstl_lightning.errors import InputError

LIMITED_TRAIN, LIMITED_TEST = 400, 40


@dataclass(frozen=True)
class SplitSizes:
    """The sizes that the user asked for. A size of None takes the split's own, or as many as there are."""

    split: str
    train_size: int | None
    test_size: int | None
    val_split: int | float

    def __post_init__(self) -> None:
        if self.split not in ("limited", "enough"):
            raise InputError(f"split: choose limited or enough, not {self.split!r}.")
        for option, size in (("train_size", self.train_size), ("test_size", self.test_size)):
            if size is not None and size < 1:
                raise InputError(f"{option} must be at least 1, not {size}.")

    def train_count(self, available: int) -> int:
        return self.train_size or (min(LIMITED_TRAIN, available) if self.split == "limited" else available)

    def test_count(self, available: int) -> int:
        return self.test_size or (min(LIMITED_TEST, available) if self.split == "limited" else available)
