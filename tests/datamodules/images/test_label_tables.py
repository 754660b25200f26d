import pandas as pd
import pytest

from pstl_lightning import files
from pstl_lightning.datamodules import ImageFolderDataModule
from pstl_lightning.errors import InputError
from tests.image_samples import files_of, labelled, save_noise, save_pictures, scenes

SCENES = scenes(24, size=16)
NAMES = [f"{n:03}.png" for n in range(20)]
LABELS = ["café" if n % 3 else "bar" for n in range(20)]
TRUTH = dict(zip(NAMES, LABELS, strict=True))
TABLE = pd.DataFrame({"file": NAMES, "label": LABELS})


@pytest.fixture
def root(tmp_path):
    return save_pictures(tmp_path, {f"images/{name}": it for name, it in zip(NAMES, SCENES, strict=False)})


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
    "masks beside the files": lambda root: save(root, TABLE.assign(mask=NAMES[::-1])),
    "a counter beside the files": lambda root: save(root, TABLE.assign(image_id=range(19, -1, -1))),
    "addresses": lambda root: save(
        root, TABLE.assign(file="https://host.example/a%20b/" + TABLE.file + "?v=2")
    ),
    "JSON": lambda root: TABLE.to_json(root / "labels.json", orient="records", indent=2),
    "JSON lines": lambda root: TABLE.to_json(root / "labels.jsonl", orient="records", lines=True),
    "one-hot": lambda root: save(root, pd.get_dummies(TABLE, columns=["label"], prefix="", prefix_sep="")),
    "ids beside ages": lambda root: save(
        root, pd.DataFrame({"no": range(20), "age": [*range(14), *range(6)], "y": LABELS})
    ),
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
        (pd.DataFrame({"scan": NAMES, "mask": NAMES[::-1], "label": LABELS}), r"\(scan, mask\).*file_column"),
        (pd.DataFrame({"no1": range(20), "no2": range(19, -1, -1), "label": LABELS}), r"\(no1, no2\)"),
        (TABLE.assign(file="x" + TABLE.file, id=range(20)), "'x000.png' in the column 'file' is no image"),
        (
            pd.DataFrame({"shot": [*NAMES[:-1], "lost.png"], "id": range(19, -1, -1), "label": LABELS}),
            "'lost.png' is no image",
        ),
        (pd.DataFrame({"file": NAMES, "age": 3, "sex": LABELS}), r"\(age, sex\).*label_column"),
    ],
)
def test_a_table_that_leaves_doubt_is_refused(root, table, message):
    save(root, table)
    with pytest.raises(InputError, match=f"labels.csv.*{message}"):
        ImageFolderDataModule(root).setup("fit")


def test_folders_are_classes_only_if_no_table_says_otherwise(tmp_path):
    save_pictures(tmp_path, {f"part{n // 10}/{name}": SCENES[n] for n, name in enumerate(NAMES)})
    save(tmp_path, TABLE.rename(columns={"label": "photographer"}), "credits.csv")
    assert ImageFolderDataModule(tmp_path).classes == ["part0", "part1"]
    for column in ("species", "label"):
        save(tmp_path, TABLE.rename(columns={"label": column}))
        with pytest.raises(InputError, match=r"labels\.csv .* otherwise than the folders.*label_column"):
            ImageFolderDataModule(tmp_path).setup("fit")
    assert ImageFolderDataModule(tmp_path, class_folders=True).classes == ["part0", "part1"]
    assert labelled(ImageFolderDataModule(tmp_path, labels="labels.csv").read()[0]) == TRUTH


@pytest.mark.parametrize("name", ["class", "kind"])
def test_a_test_table_may_call_its_classes_otherwise(root, name):
    save(root, TABLE[:15], "train.csv")
    save(root, TABLE[15:].rename(columns={"label": name}), "test.csv")
    assert labelled(ImageFolderDataModule(root).read()[1]) == dict(TABLE[15:].values)


@pytest.mark.parametrize(
    ("test", "message"),
    [
        (pd.DataFrame({"file": NAMES[15:], "code": [0, 1, 0, 1, 0]}), "lacks label.*but has code"),
        (TABLE[15:].assign(file=list("vwxyz")), "no column names an image"),
    ],
)
def test_a_test_table_is_never_passed_over(root, test, message):
    save(root, TABLE[:15], "train.csv")
    save(root, test, "test.csv")
    with pytest.raises(InputError, match=f"test.csv.*{message}"):
        ImageFolderDataModule(root).read()


@pytest.mark.parametrize("test", [TABLE[15:], TABLE[15:][["file"]]])
def test_an_image_that_is_listed_for_testing_too_does_not_train(root, test):
    save(root, TABLE, "train.csv")
    save(root, test, "test.csv")
    assert [list(labelled(part)) for part in ImageFolderDataModule(root).read()] == [NAMES[:15], NAMES[15:]]


def test_split_folders_count_below_a_folder_of_images(tmp_path):
    save_noise(tmp_path, [f"images/{'train' if n < 15 else 'test'}/{name}" for n, name in enumerate(NAMES)])
    save(tmp_path)
    assert list(labelled(ImageFolderDataModule(tmp_path).read()[1])) == NAMES[15:]


def test_a_missing_image_is_not_replaced_by_its_namesake(tmp_path):
    paths = [f"{folder}/{n}.png" for folder in "ab" for n in range(4)]
    save_noise(tmp_path, paths[1:])
    save(tmp_path, pd.DataFrame({"file": paths[:4], "label": LABELS[:4]}))
    with pytest.raises(InputError, match=r"'a/0\.png' is no image"):
        ImageFolderDataModule(tmp_path, labels="labels.csv").read()


def test_beside_class_folders_a_table_still_gives_splits_and_patients(tmp_path):
    save_noise(tmp_path, [f"{label}/{name}" for name, label in TRUTH.items()])
    patients = [n % 7 for n in range(20)]
    save(tmp_path, pd.DataFrame({"file": NAMES, "patient": patients, "set": ["train"] * 18 + ["test"] * 2}))
    train, val, test = files_of(ImageFolderDataModule(tmp_path))
    assert sorted(test) == NAMES[18:]
    assert sorted(train + val) == [name for n, name in enumerate(NAMES) if n % 7 not in (4, 5)]


def test_findings_by_patient_folder_need_their_column_and_leave_blanks_out(tmp_path):
    for split, first, cells in (
        ("train", 0, ["1.0", "", "0.0", "-1.0"] * 3),
        ("valid", 50, ["1.0", "0.0"] * 2),
    ):
        paths = [f"{split}/patient{first + n}/study1/view1.png" for n in range(len(cells))]
        save_noise(tmp_path, paths, seed=first)
        table = pd.DataFrame({"Path": [f"Chest/{it}" for it in paths], "View": "AP", "Edema": cells})
        save(tmp_path, table, f"{split}.csv")
    with pytest.raises(InputError, match=r"train\.csv.*label_column"):
        ImageFolderDataModule(tmp_path).read()
    train, test = ImageFolderDataModule(tmp_path, label_column="edema").read()
    assert (train.classes, len(train), len(test)) == (("-1", "0", "1"), 9, 4)


@pytest.mark.parametrize("name", ["labels.csv", "test.csv"])
def test_a_damaged_table_of_labels_is_not_passed_over_for_another(root, name):
    save(root, TABLE.rename(columns={"label": "camera"}), "details.csv")
    (root / name).write_text(TABLE.to_csv(index=False) + "a,b,c\n")
    with pytest.raises(InputError, match=f"{name}.*3 cells"):
        ImageFolderDataModule(root).read()


def test_an_accent_late_in_a_windows_file_is_refused(root, monkeypatch):
    monkeypatch.setattr(files, "_SAMPLE_BYTES", 16)
    save(root, encoding="cp1252")
    with pytest.raises(InputError, match=r"labels\.csv.*Save it as UTF-8"):
        ImageFolderDataModule(root).read()


def test_measurements_are_classes_only_when_told(root):
    save(root, TABLE.assign(label=[0, 0.5] * 10))
    with pytest.raises(InputError, match=r"labels\.csv.*'label'.*fraction.*as_classes"):
        ImageFolderDataModule(root).read()
    assert ImageFolderDataModule(root, as_classes=True).classes == ["0", "0.5"]


def test_a_class_may_be_called_na(root):
    save(root, TABLE.assign(label=["NA", "EU"] * 10))
    assert ImageFolderDataModule(root, missing_labels=[]).classes == ["EU", "NA"]
