"""However a table is spelt, it is refused, or read with its true labels and no leak."""

import random
from itertools import combinations

import pandas as pd
import pytest

from pstl_lightning.datamodules import ImageFolderDataModule
from pstl_lightning.errors import InputError
from tests.image_samples import files_of, labelled, save_noise

FILES = [f"{n}.png" for n in range(1, 49)]
PATIENT = {file: n % 16 for n, file in enumerate(FILES)}
TABLE = pd.DataFrame({"file": FILES, "label": ["ant", "bee", "bee"] * 16, "patient": PATIENT.values()})
HEADERS = {
    "file": ["file", "File Name", "IMAGE", "image_id", "scan"],
    "label": ["label", "Class", "CATEGORY", "finding"],
    "patient": ["patient", "Patient ID", "patient_no", "SUBJECT", "owner"],
    "split": ["split", "Set", "part", "Data Split"],
}
ROLES = {
    "train": ["train", "Train", "TRAINING", " train_set"],
    "test": ["test", "TEST", "Testing", "hold-out"],
}
NUMBERS = ["{}", "{}.0", "{:03}", " {} "]
CODES = ["P-{}", "p-{}", "P_{}", "p.{} "]


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    return save_noise(tmp_path_factory.mktemp("pictures"), [f"images/{file}" for file in FILES])


@pytest.fixture
def root(pictures):
    yield pictures
    for table in pictures.glob("*.csv"):
        table.unlink()


def patients_apart(data):
    parts = [{PATIENT[file] for file in part} for part in files_of(data)]
    return not any(ours & theirs for ours, theirs in combinations(parts, 2))


def write_oddly(root, draw):
    """Write one table or two, and return the options for them, the true labels and the test files."""
    classes = draw.choice([["ant", "bee"], ["0", "1", "2"], ["EU", "NA", "SA"], ["train", "bus"], ["a", "A"]])
    truth = {file: draw.choice(classes) for file in FILES}
    layout = draw.choice(["none", "column", "tables"])
    tested = set() if layout == "none" else set(draw.sample(FILES, 6))
    spellings = draw.choice([NUMBERS, CODES])
    file_form = draw.choice(
        ["{}.png", "{}", "images/{}.PNG", "C:\\scans\\{}.png", "/data/local-files/?d={}.png"]
    )
    rows = [
        {
            "file": file_form.format(file.removesuffix(".png")),
            "label": truth[file] + draw.choice(["", " ", ".0" if "0" in classes else ""]),
            "patient": draw.choice(spellings).format(PATIENT[file]),
            "split": draw.choice(ROLES["test" if file in tested else "train"]),
        }
        for file in FILES
    ]
    if draw.random() < 0.2:
        draw.choice(rows)["split"] = draw.choice(["", "tset", "?"])
    table = pd.DataFrame(rows, FILES).drop(columns=[] if layout == "column" else "split")
    table = table.loc[draw.sample(FILES, len(FILES)), draw.sample(list(table), table.shape[1])]
    in_test = table.index.isin(tested)
    parts = {"test": table[in_test], "train": table[~in_test]} if layout == "tables" else {"labels": table}
    options = {}
    for name, part in parts.items():
        headers = {column: draw.choice(names) for column, names in HEADERS.items()}
        if headers["patient"] == "owner" or ("group" not in options and draw.random() < 0.2):
            options["group"] = headers["patient"].swapcase()
        part = part.rename(columns=headers).reset_index(drop=True)
        if draw.random() < 0.3:
            part.insert(0, draw.choice(["id", "", "No."]), range(1, len(part) + 1))
        part.to_csv(root / f"{name}.csv", index=False, sep=draw.choice(",;\t"))
    if draw.random() < 0.3:
        options["label_column"] = headers["label"].swapcase()
    if draw.random() < 0.6:
        options["missing_labels"] = []
    return options, truth, tested


def test_an_odd_table_is_refused_or_read_truly_without_a_leak(root):
    refused = 0
    for seed in range(100):
        for table in root.glob("*.csv"):
            table.unlink()
        options, truth, tested = write_oddly(root, random.Random(seed))
        data = ImageFolderDataModule(root, split="enough", **options)
        try:
            train, val, held_out = files_of(data)
        except InputError:
            refused += 1
            continue
        assert {file: it for part in data.read() if part for file, it in labelled(part).items()} == truth, (
            seed
        )
        assert not tested & {*train, *val} and tested <= set(held_out), seed
        assert patients_apart(data), seed
    assert refused < 45


@pytest.mark.parametrize("name", ["patient", "Subject", "donor_id"])
def test_a_column_of_people_groups_by_itself_unless_group_is_false(root, name):
    TABLE.rename(columns={"patient": name}).to_csv(root / "labels.csv", index=False)
    assert patients_apart(ImageFolderDataModule(root))
    assert not patients_apart(ImageFolderDataModule(root, group=False))


def test_group_and_patient_both_hold(root):
    TABLE.assign(site=[n % 8 if n < 16 else n for n in range(48)]).to_csv(root / "labels.csv", index=False)
    parts = [
        {PATIENT[file] % 8 for file in part} for part in files_of(ImageFolderDataModule(root, group="Site"))
    ]
    assert sum(map(len, parts)) == 8


@pytest.mark.parametrize(
    "columns", [{"subject": ["sea", "sky", "town", "wood"] * 12}, {"family": TABLE.label}]
)
def test_a_topic_or_a_classs_family_is_no_group(root, columns):
    TABLE[["file", "label"]].assign(**columns).to_csv(root / "labels.csv", index=False)
    assert ImageFolderDataModule(root).read()[0].groups == ()


@pytest.mark.parametrize(
    ("group", "message"), [("patient", "no table gives the patient"), (None, "group to false")]
)
def test_test_images_of_unknown_patients_are_refused(root, tmp_path, group, message):
    TABLE.to_csv(root / "labels.csv", index=False)
    save_noise(tmp_path, ["ant/patient1.png", "bee/patient2.png"], seed=1)
    with pytest.raises(InputError, match=message):
        ImageFolderDataModule(root, test_dir=tmp_path, group=group).setup("fit")


def test_a_columns_name_is_not_used_as_a_pattern(tmp_path):
    save_noise(tmp_path, [f"{'ab'[n % 2]}/patient{n}.png" for n in range(12)])
    with pytest.raises(InputError, match="'patient' is no column"):
        ImageFolderDataModule(tmp_path, group="patient").read()


def test_a_picture_under_two_classes_is_named_and_left_out(tmp_path, caplog):
    names = [f"{n}.png" for n in range(20)]
    save_noise(tmp_path, [f"{'ab'[n % 2]}/{name}" for n, name in enumerate(names)])
    (tmp_path / "a/again.png").write_bytes((tmp_path / "b/1.png").read_bytes())
    used = {file for part in files_of(ImageFolderDataModule(tmp_path)) for file in part}
    assert used == set(names) - {"1.png"}
    assert "conflict" in caplog.text and "again.png (a) and" in caplog.text and "1.png (b)" in caplog.text
