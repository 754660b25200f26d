"""What labelling tools export is read as it comes."""

import json
from pathlib import Path
from urllib.parse import quote

import pandas as pd
import pytest

from pstl_lightning.datamodules import ImageFolderDataModule
from pstl_lightning.errors import InputError
from tests.image_samples import labelled, save_noise

TRUTH = {f"{n}.png": "Wren" if n <= 6 else "Robin" for n in range(1, 13)}
ADDRESSES = {
    "uploaded": lambda name: (
        f"/data/upload/3/0a1b2c3d-{name.replace(' ', '_').replace('(', '').replace(')', '')}"
    ),
    "local": lambda name: f"/data/local-files/?d={quote(f'birds/{name}')}",
    "local, at the top": lambda name: f"/data/local-files/?d={quote(name)}",
    "in a bucket": lambda name: f"s3://bucket/birds/{name}",
}


def predicted(data):
    return [Path(name).name for name in next(iter(data.predict_dataloader()))[1]]


def annotation(*choices, **more):
    result = {"from_name": "bird", "to_name": "image", "type": "choices", "value": {"choices": choices}}
    return {"id": 1, "result": [result], "was_cancelled": False} | more


@pytest.mark.parametrize("form", ["csv", "json_min", "json"])
@pytest.mark.parametrize("address", ADDRESSES)
@pytest.mark.parametrize("name", ["{}", "bird (a) {}"])
def test_label_studio(tmp_path, form, address, name):
    # The tasks are counted in a file picker's order, so their numbers name other photographs.
    truth = {name.format(file): TRUTH[file] for file in sorted(TRUTH)}
    save_noise(tmp_path / "birds", truth)
    tasks = [(n, ADDRESSES[address](file), label) for n, (file, label) in enumerate(truth.items(), start=1)]
    table = pd.DataFrame(tasks, columns=["id", "image", "bird"]).assign(annotator=1, lead_time=2.5)
    table = table.assign(annotation_id=table.id, created_at="2024-01-05T10:00:00Z").sort_index(axis=1)
    if form == "csv":
        table.to_csv(tmp_path / "project-3.csv", index=False)
    elif form == "json_min":
        table.to_json(tmp_path / "project-3.json", orient="records")
    else:
        skipped = annotation("Owl", was_cancelled=True)
        full = [
            {
                "id": n,
                "data": {"image": image, "label": "guess"},
                "annotations": [skipped, annotation(it)],
                "predictions": [7],
            }
            for n, image, it in tasks
        ]
        (tmp_path / "project-3.json").write_text(json.dumps(full))
    assert labelled(ImageFolderDataModule(tmp_path).read()[0]) == truth


@pytest.mark.parametrize(
    ("annotations", "message"),
    [([annotation("Wren", "Owl")], "several labels"), ([annotation("Wren"), annotation("Owl")], "both")],
)
def test_label_studios_several_choices_and_disagreements_are_named(tmp_path, annotations, message):
    tasks = [{"data": {"image": file}, "annotations": [annotation(it)]} for file, it in TRUTH.items()]
    tasks[0]["annotations"] = annotations
    (save_noise(tmp_path, TRUTH) / "export.json").write_text(json.dumps(tasks))
    with pytest.raises(InputError, match=f"export.json.*{message}"):
        ImageFolderDataModule(tmp_path).read()


@pytest.mark.parametrize("subsets", [("default", "default"), ("Train", "Test")])
def test_cvat_for_images(tmp_path, subsets):
    images = [f'<image id="0" name="new.png" subset="{subsets[0]}"></image>']
    save_noise(tmp_path / "images" / subsets[0], ["new.png"], seed=99)
    for n, (file, label) in enumerate(TRUTH.items(), start=1):
        subset = subsets[n % 6 == 0]
        save_noise(tmp_path / "images" / subset, [file], seed=n)
        images.append(f'<image id="{n}" name="{file}" subset="{subset}"><tag label="{label}"/></image>')
    text = f'<?xml version="1.0" encoding="utf-8"?><annotations><meta/>{"".join(images)}</annotations>'
    (tmp_path / "annotations.xml").write_text(text)
    data = ImageFolderDataModule(tmp_path)
    train, test = data.read()
    held_out = labelled(test) if test else {}
    assert labelled(train) | held_out == TRUTH and predicted(data) == ["new.png"]
    assert sorted(held_out) == (["12.png", "6.png"] if "Test" in subsets else [])


@pytest.mark.parametrize("folder", ["no_label", "Unlabeled"])
def test_a_folder_of_untagged_images_is_no_class(tmp_path, folder):
    save_noise(tmp_path, [*(f"{label}/{file}" for file, label in TRUTH.items()), f"{folder}/new.png"])
    data = ImageFolderDataModule(tmp_path)
    assert labelled(data.read()[0]) == TRUTH and predicted(data) == ["new.png"]
    assert folder in ImageFolderDataModule(tmp_path, class_folders=True).classes


def test_roboflow(tmp_path):
    for seed, split in enumerate(["train", "valid", "test"]):
        rows = {
            f"{split}{file}": f"{int(it == 'Robin')}, 0, {int(it == 'Wren')}" for file, it in TRUTH.items()
        }
        rows |= {f"{split}_new.png": "0, 1, 0", f"{split}_null.png": "0, 0, 0"}
        lines = ["filename, Robin, Unlabeled, Wren", *(f"{file}, {cells}" for file, cells in rows.items())]
        (save_noise(tmp_path / split, rows, seed) / "_classes.csv").write_text("\n".join(lines))
    (tmp_path / "README.roboflow.txt").write_text("Birds, v1\n")
    train, test = ImageFolderDataModule(tmp_path).read()
    assert labelled(train) == {split + file: it for split in ("train", "valid") for file, it in TRUTH.items()}
    assert labelled(test) == {f"test{file}": label for file, label in TRUTH.items()}


def save_metadata(folder, truth, seed=0):
    lines = [json.dumps({"file_name": file, "label": label}) for file, label in truth.items()]
    (save_noise(folder, truth, seed) / "metadata.jsonl").write_text("\n".join(lines) + "\n")


@pytest.mark.parametrize("above", ["", "data"])
def test_hugging_faces_splits_may_repeat_their_file_names(tmp_path, above):
    other = dict(zip(TRUTH, reversed(TRUTH.values()), strict=True))
    save_metadata(tmp_path / above / "train", TRUTH)
    save_metadata(tmp_path / above / "test", other, seed=1)
    assert list(map(labelled, ImageFolderDataModule(tmp_path).read())) == [TRUTH, other]


@pytest.mark.parametrize("one_table", [True, False])
def test_hugging_faces_metadata_wins_over_folders_of_batches(tmp_path, one_table):
    if one_table:
        save_metadata(tmp_path, {f"batch{n % 2}/{file}": it for n, (file, it) in enumerate(TRUTH.items())})
    else:
        for batch in range(2):
            save_metadata(tmp_path / f"batch{batch}", dict(list(TRUTH.items())[batch::2]), seed=batch)
    assert labelled(ImageFolderDataModule(tmp_path).read()[0]) == TRUTH


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("metadata.jsonl", '{"file_name": "1.png"}\n{"file_name": ', "not valid JSON.*line 2"),
        ("coco.json", '{"images": [], "annotations": []}', "holds no table"),
        ("coco.json", '{\n"images": []\n}', "holds no table"),
        ("annotations.xml", "<annotations><image>", "not valid XML"),
        ("annotations.xml", "<annotations><track/></annotations>", "CVAT for images"),
    ],
)
def test_an_export_that_cannot_be_read_is_named(tmp_path, name, content, message):
    (save_noise(tmp_path, TRUTH) / name).write_text(content)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        ImageFolderDataModule(tmp_path).read()


def test_label_studios_local_files_may_have_namesakes(tmp_path):
    truth = {f"day {day}/{file}": label for day, label in enumerate(["Robin", "Wren"]) for file in TRUTH}
    addresses = [f"/data/local-files/?d={quote(path)}" for path in truth]
    table = pd.DataFrame({"image": addresses, "choice": truth.values()})
    table.to_csv(save_noise(tmp_path, truth) / "export.csv", index=False)
    images, _ = ImageFolderDataModule(tmp_path, labels="export.csv").read()
    assert (images.classes, images.labels.tolist()) == (("Robin", "Wren"), [0] * 12 + [1] * 12)
