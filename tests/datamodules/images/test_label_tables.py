from pathlib import Path

import pandas as pd
import pytest

from pstl_lightning.datamodules import ImageFolderDataModule
from pstl_lightning.errors import InputError
from tests.image_samples import files_of, save_pictures, scenes

SCENES = scenes(24, size=16)
NAMES = [f"{n:03}.png" for n in range(20)]
LABELS = ["café" if n % 3 else "bar" for n in range(20)]
TRUTH = dict(zip(NAMES, LABELS, strict=True))
TABLE = pd.DataFrame({"file": NAMES, "label": LABELS})


@pytest.fixture
def root(tmp_path):
    return save_pictures(tmp_path, {f"images/{name}": it for name, it in zip(NAMES, SCENES, strict=False)})


def labelled(images):
    return {
        Path(images.pictures.name(n)).name: images.classes[label] for n, label in enumerate(images.labels)
    }


def save(root, table=TABLE, name="labels.csv", **options):
    table.to_csv(root / name, **{"index": False, **options})


SAVERS = {
    "plain": save,
    "Excel in Europe": lambda root: save(root, sep=";", encoding="cp1252", lineterminator="\r\n"),
    "Unicode text": lambda root: save(root, name="labels.txt", sep="\t", encoding="utf-16"),
    "workbook": lambda root: TABLE.to_excel(root / "labels.xlsx", index=False),
    "no header": lambda root: save(root, header=False),
    "row numbers": lambda root: save(root, TABLE[::-1].reset_index(drop=True), index=True),
    "other names and order": lambda root: save(root, pd.DataFrame({"breed": LABELS, "photo": NAMES})),
    "more columns": lambda root: save(root, TABLE.assign(width=16, note="ok")),
    "ids without zeros": lambda root: save(root, TABLE.assign(file=range(20))),
    "another machine's paths": lambda root: save(root, TABLE.assign(file="C:\\data\\Images\\" + TABLE.file)),
    "a repeated row": lambda root: save(root, pd.concat([TABLE, TABLE[:1]])),
    "stray case": lambda root: save(root, TABLE.assign(label=["BAR ", *LABELS[1:]])),
}


@pytest.mark.parametrize("form", SAVERS)
def test_every_way_of_saving_gives_the_same_labels(root, form):
    SAVERS[form](root)
    assert labelled(ImageFolderDataModule(root).read()[0]) == TRUTH


def test_options_name_the_table_and_its_columns(root):
    save(root, pd.DataFrame({"scan": NAMES, "mask": NAMES[::-1], "place": LABELS, "site": 1}))
    options = {"labels": root / "labels.csv", "file_column": "scan", "label_column": "place"}
    assert labelled(ImageFolderDataModule(root / "images", **options).read()[0]) == TRUTH


def test_a_contests_unlabelled_images_are_predicted(root):
    (root / "images").rename(root / "train_images")
    save_pictures(root / "test_images", dict(zip(NAMES, SCENES[20:], strict=False)))
    save(root, name="train.csv")
    save(root, TABLE[:4][["file"]], name="test.csv")
    save(root, TABLE[:4].assign(label="bar"), name="sample_submission.csv")
    data = ImageFolderDataModule(root)
    train, test = data.read()
    assert (labelled(train), test) == (TRUTH, None)
    assert list(next(iter(data.predict_dataloader()))[1]) == [
        str(root / "test_images" / n) for n in NAMES[:4]
    ]


@pytest.mark.parametrize("form", ["column", "tables"])
def test_a_given_split_is_kept(root, form):
    if form == "column":
        save(root, TABLE.assign(split=["train"] * 15 + ["test"] * 5))
    else:
        save(root, TABLE[:15], "train.csv")
        save(root, TABLE[15:], "test.csv")
    train, test = ImageFolderDataModule(root).read()
    assert list(labelled(test)) == NAMES[15:] and labelled(train) | labelled(test) == TRUTH


def test_whole_numbers_are_one_class_and_a_blank_is_none(root, caplog):
    caplog.set_level("INFO")
    save(root, TABLE.assign(label=[None, *(2 * (n % 2) - 1 for n in range(19))]))
    train, _ = ImageFolderDataModule(root).read()
    assert (train.classes, len(train)) == (("-1", "1"), 19) and "1 image(s) have no label" in caplog.text


def test_a_column_keeps_patients_together(root):
    save(root, TABLE.assign(patient=[f"p{n // 2}" for n in range(20)]))
    parts = [
        {int(name[:3]) // 2 for name in part}
        for part in files_of(ImageFolderDataModule(root, group="patient"))
    ]
    assert sum(map(len, parts)) == 10


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (TABLE.assign(file=[*NAMES[:-1], "lost.png"]), "'lost.png' is no image"),
        (TABLE.assign(file=[*NAMES[:-1], NAMES[0]]), "labelled both 'bar' and 'café'"),
        (TABLE.assign(file="x" + TABLE.file), "no column names an image"),
        (TABLE.assign(label="", site=LABELS), "labels no image"),
        (TABLE.assign(mask=NAMES[::-1]), "file, mask all name images.*file_column"),
        (pd.DataFrame({"file": NAMES, "age": 3, "sex": LABELS}), r"\(age, sex\).*label_column"),
    ],
)
def test_a_table_that_leaves_doubt_is_refused(root, table, message):
    save(root, table)
    with pytest.raises(InputError, match=f"labels.csv.*{message}"):
        ImageFolderDataModule(root).setup("fit")


def test_folders_are_classes_only_if_no_table_says_otherwise(tmp_path):
    save_pictures(tmp_path, {f"part{n // 10}/{name}": SCENES[n] for n, name in enumerate(NAMES)})
    save(tmp_path, TABLE.rename(columns={"label": "photographer"}))
    assert ImageFolderDataModule(tmp_path).classes == ["part0", "part1"]
    save(tmp_path)
    with pytest.raises(InputError, match="otherwise than the folders"):
        ImageFolderDataModule(tmp_path).setup("fit")
    assert labelled(ImageFolderDataModule(tmp_path, labels="labels.csv").read()[0]) == TRUTH
