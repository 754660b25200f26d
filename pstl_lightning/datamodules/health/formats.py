"""What GEO's series matrices and Illumina's sample sheets say about their samples."""

import re
from collections import Counter, defaultdict

import pandas as pd

from pstl_lightning.datamodules.tables.cells import label, tidy
from pstl_lightning.datamodules.tables.names import bare
from pstl_lightning.errors import InputError

CHIP_ID = "chip id"
_CHIP = re.compile(r"(\d{9,12})(?:\.0)?_(R\d\dC\d\d)")
_SLIDE, _ARRAY = ("sentrixid", "sentrixbarcode", "slide"), ("sentrixposition", "array")
_PAIR = re.compile(r"(.*?[^\W\d].*?)\s*(?:: |:(?!.*: )|=(?!.*:))\s*(.*)", re.DOTALL)
_MEASURED = re.compile(r"([\d.]+) ?(y|yo|yr|year|month|week|wk|day|kg|g|cm)s?( old)?", re.IGNORECASE)


def geo_samples(preamble: str, file: str) -> pd.DataFrame:
    """Return a row per sample. The keys of its ``key: value`` cells need not line up between samples."""
    # A protocol's text may hold line breaks and quotes, but no tab.
    lines = [[tidy(cell).strip('"') for cell in line.split("\t")] for line in re.split(r"\n(?=!)", preamble)]
    ids = next((line[1:] for line in lines if line[0] == "!Sample_geo_accession"), [])
    if not ids:
        raise InputError(f"{file} has no !Sample_geo_accession line. Download the series matrix again.")
    entries = []
    for row, (kind, *cells) in enumerate(lines):
        for sample, cell in enumerate(cells[: len(ids)]):
            if kind in ("!Sample_title", "!Sample_description"):
                entries.append((row, sample, kind.removeprefix("!Sample_"), cell))
            elif kind.startswith("!Sample_supplementary_file") and (chip := _CHIP.search(cell)):
                entries.append((row, sample, "basename", chip[0]))
            elif kind.startswith("!Sample_characteristics") and cell:
                pairs = [_PAIR.fullmatch(part.strip()) for part in cell.split(";")]
                for pair in pairs if all(pairs) else [_PAIR.fullmatch(cell)]:
                    entries.append(
                        (row, sample, pair[1] if pair else "characteristic", pair[2] if pair else cell)
                    )
    counts = Counter((sample, label(key)) for _, sample, key, _ in entries)
    repeated = {key for (_, key), count in counts.items() if count > 1}
    columns: dict[tuple[str, int], list[str]] = defaultdict(lambda: [""] * len(ids))
    names: dict[tuple[str, int], str] = {}
    for row, sample, key, value in entries:
        # Only its line tells which of two like keys a cell belongs to.
        place = label(key), row if label(key) in repeated else 0
        while columns[place][sample]:
            place = place[0], place[1] + len(lines)
        columns[place][sample] = value
        names.setdefault(place, key)
    table = [ids, *map(_without_unit, columns.values())]
    return pd.DataFrame(zip(*table, strict=True), columns=["geo_accession", *names.values()], dtype=object)


def _without_unit(cells: list[str]) -> list[str]:
    """Turn "45 years" into 45, unless another sample's is in months."""
    found = [_MEASURED.fullmatch(cell) for cell in cells]
    if len({match[2][0].lower() for match in found if match}) > 1:
        return cells
    return [match[1] if match else cell for match, cell in zip(found, cells, strict=True)]


def with_chip_ids(table: pd.DataFrame) -> pd.DataFrame:
    """Add each sample's ``200000000001_R01C01``, by which minfi and sesame name a matrix's columns."""
    at = {bare(name): column for column, name in enumerate(table)}
    parts = [next((at[name] for name in names if name in at), None) for names in (_SLIDE, _ARRAY)]
    columns = [at.get("basename")] if None in parts else parts
    if None in columns:
        return table
    found = [_CHIP.search("_".join(row)) for row in table.iloc[:, columns].to_numpy()]
    table[CHIP_ID] = ["_".join(chip.groups()) if chip else "" for chip in found]
    return table
