"""From a file to a table of labels: spreadsheets, JSON records, and what labelling tools export."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from pstl_lightning.datamodules.labels.roles import role_of
from pstl_lightning.datamodules.labels.table import Column, LabelTable
from pstl_lightning.datamodules.tables import Layout, read_table
from pstl_lightning.datamodules.tables.cells import tidy
from pstl_lightning.datamodules.tables.header import NoTable
from pstl_lightning.datamodules.tables.sheets import WORKBOOK_SUFFIXES, require_few_cells
from pstl_lightning.errors import InputError, cause_of
from pstl_lightning.files import open_text

Record = dict[str, Any]
RECORD_SUFFIXES = (".json", ".jsonl", ".ndjson", ".xml")
_LABEL_STUDIO_SIGNS = frozenset({"annotation_id", "annotator", "lead_time"})
_LABEL_STUDIO_COLUMNS = _LABEL_STUDIO_SIGNS | {"id", "created_at", "updated_at", "agreement", "history"}
_WHOLE_SAMPLE_ANSWERS = ("choices", "taxonomy", "rating", "number")
_ROBOFLOW = "_classes.csv"
_LONGEST_RECORD = 1 << 20
_NO_SPACE = re.compile(r"\S")


def read_label_table(path: Path, layout: Layout) -> LabelTable:
    """Read text, Excel, Parquet, JSON, JSON lines, or CVAT's XML. A plain list is one column without a name.

    Example::

        read_label_table(Path("metadata.jsonl"), Layout()).named("Label", "label_column").cells
    """
    suffix = path.suffix.lower()
    if suffix == ".xml":
        return replace(_from_records(path, _cvat_images(path)), exported=True)
    table = _json(path) if suffix in RECORD_SUFFIXES else _spreadsheet(path, layout)
    if {column.name for column in table.columns} >= _LABEL_STUDIO_SIGNS:
        return replace(table, exported=True, bookkeeping=_LABEL_STUDIO_COLUMNS)
    return _roboflow(table) if path.name == _ROBOFLOW else table


def _spreadsheet(path: Path, layout: Layout) -> LabelTable:
    try:
        frame = read_table(path, str(path), layout)
    except NoTable:
        if path.suffix.lower() in WORKBOOK_SUFFIXES:
            raise
        with open_text(path) as text:
            lines = [line.strip().strip('"') for line in text if line.strip()]
        return LabelTable(str(path), [Column("", lines)])
    return LabelTable(str(path), [Column(name, cells.tolist()) for name, cells in frame.items()])


def _roboflow(table: LabelTable) -> LabelTable:
    """Roboflow gives a sample that has no class a 0 in every column."""
    flagged = {column: column.flags for column in table.columns if column.flags}
    labelled = [any(row) for row in zip(*flagged.values(), strict=True)]

    def blanked(column: Column) -> Column:
        return Column(
            column.name, [it if kept else "" for it, kept in zip(column.cells, labelled, strict=True)]
        )

    return LabelTable(
        table.file, [blanked(it) if it in flagged else it for it in table.columns], exported=True
    )


def _json(path: Path) -> LabelTable:
    with open_text(path) as text:
        first = text.readline(_LONGEST_RECORD).strip()
        # One large object, such as COCO's, is no table and is not worth parsing.
        if path.suffix.lower() == ".json" and first.startswith("{") and not first.endswith("}"):
            raise _no_records(path)
        text.seek(0)
        content = text.read()
    # Numbers stay as they were written.
    decoder = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str)
    records: list[Any] = []
    at = _after_spaces(content, 0)
    try:
        while at < len(content):
            value, end = decoder.raw_decode(content, at)
            records += value if isinstance(value, list) else [value]
            at = _after_spaces(content, end)
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(
            f"{path} is not valid JSON ({cause_of(error)}). Mend it, or export it again."
        ) from error
    # A lone object in a .json file is more often settings than a sample.
    fewest = 2 if path.suffix.lower() == ".json" and first.startswith("{") else 1
    if len(records) < fewest or not all(isinstance(record, dict) for record in records):
        raise _no_records(path)
    if not all(isinstance(it.get("data"), dict) and "annotations" in it for it in records):
        return _from_records(path, records)
    try:
        rows = [row for task in records for row in _label_studio_rows(task)]
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} has annotations that are not Label Studio's. Export it again.") from error
    given = {tidy(key) for task in records for key in task["data"]}
    columns = [replace(it, annotated=it.name not in given) for it in _from_records(path, rows).columns]
    return LabelTable(str(path), columns, exported=True)


def _no_records(path: Path) -> NoTable:
    return NoTable(
        f"{path} holds no table. Give JSON with an object for each sample, in a list or one on each line."
    )


def _after_spaces(content: str, start: int) -> int:
    found = _NO_SPACE.search(content, start)
    return found.start() if found else len(content)


def _label_studio_rows(task: Record) -> Iterator[Record]:
    """Yield a row for each annotation of a task, as Label Studio's own CSV has. Predictions are no labels."""
    finished = [it for it in task["annotations"] if not it.get("was_cancelled")]
    for annotation in finished or [{"result": []}]:
        answers = defaultdict(list)
        for result in annotation["result"]:
            if (kind := result["type"]) in _WHOLE_SAMPLE_ANSWERS:
                answer = result["value"][kind]
                for each in answer if isinstance(answer, list) else [answer]:
                    answers[str(result["from_name"])].append("/".join(each) if kind == "taxonomy" else each)
        yield task["data"] | answers


def _cvat_images(path: Path) -> list[Record]:
    """Return a row for each ``<image>`` of the format "CVAT for images", with its tags as its labels."""
    try:
        with open_text(path) as text:
            root = ElementTree.fromstring(text.read())
    except ElementTree.ParseError as error:
        raise InputError(f"{path} is not valid XML ({cause_of(error)}). Export it again.") from error
    images = root.findall("image") if root.tag == "annotations" else []
    if not images:
        raise NoTable(f"{path} holds no table. From CVAT, export the format 'CVAT for images', with tags.")
    has_splits = any(role_of(subset) for subset in {image.get("subset", "") for image in images})
    return [
        {attribute.get("name", ""): attribute.text for attribute in image.findall("tag/attribute")}
        | {"file": image.get("name"), "label": [*{tag.get("label"): None for tag in image.findall("tag")}]}
        | ({"subset": image.get("subset")} if has_splits else {})
        for image in images
    ]


def _from_records(path: Path, records: list[Record]) -> LabelTable:
    keys = dict.fromkeys(key for record in records for key in record)
    require_few_cells(len(keys) * len(records), str(path))
    return LabelTable(str(path), [Column(tidy(key), [_cell(it.get(key)) for it in records]) for key in keys])


def _cell(value: object) -> str:
    if isinstance(value, list) and len(value) < 2:
        return _cell(value[0]) if value else ""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    return "" if value is None else str(value).strip()
