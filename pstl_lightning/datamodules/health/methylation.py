"""Read a methylation matrix into betas, a block at a time, at four bytes a value."""

import logging
import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from pstl_lightning.datamodules.health.tables.cells import MISSING_NUMBER, examples, is_number, numbers, tidy
from pstl_lightning.datamodules.health.tables.sheets import Sheet
from pstl_lightning.datamodules.health.tables.table import Axis, Table, id_columns
from pstl_lightning.errors import InputError

log = logging.getLogger(__name__)

Betas = NDArray[np.float32]
_CPG = re.compile(r"(cg|cpg[\W_]?)\d+(_\w+)?|ch\.\w+\.\w+|chr\w+[:_.-]\d+([:_.-]\d+)?", re.IGNORECASE)
_ANNOTATION = re.compile(
    r".*(detection|p[\W_]?val).*|unnamed: \d+|chr|chrom(osome)?|pos(ition)?|start|end|mapinfo|index|targetid"
    r"|genomic.coordinate|gene([\W_]?(name|symbol|id))?|",
    re.IGNORECASE,
)
_BETA_SUFFIX = re.compile(r"[\W_](avg[\W_])?beta$", re.IGNORECASE)
_INTENSITY = re.compile(r"signal|intensit|methylated", re.IGNORECASE)


def looks_like_methylation(sheet: Sheet) -> bool:
    """Tell a methylation matrix from a survey by its CpG names or, without them, by its values."""
    if sheet.samples or _mostly_cpgs(sheet.header) or _cpg_column(sheet) is not None:
        return True
    values = numbers(cell.strip().replace(",", ".") for row in sheet.head[:8] for cell in row[1:])
    return len(sheet.header) > 20 and bool(np.mean((values > 0) & (values < 1)) > 0.8)


def read_methylation(sheet: Sheet, missing: Sequence[str] = ()) -> Table:
    """Read betas or M-values, with CpGs in rows or in columns, and return betas."""
    if not sheet.head:
        raise InputError(f"{sheet.file} has a header and no rows. Use the file that holds the betas.")
    header = [_BETA_SUFFIX.sub("", name) for name in sheet.header]
    cpg_column, cpgs_in_header = _cpg_column(sheet), _mostly_cpgs(header)
    if cpg_column is not None and cpgs_in_header:
        raise InputError(
            f"{sheet.file}: the orientation is ambiguous, since both the header ({examples(header[1:])}) and "
            f"the rows ({examples(row[cpg_column] for row in sheet.head)}) name CpGs. One must name subjects."
        )
    gaps = MISSING_NUMBER | {tidy(word).casefold() for word in missing}
    if cpgs_in_header:
        labels = [column for column, name in enumerate(header) if not _CPG.fullmatch(name)]
    else:
        labels = [column for column in range(len(header)) if _holds_labels(sheet, column, gaps)]
        labels = sorted({*labels, cpg_column or 0})
    columns = sorted(set(range(len(header))) - set(labels))
    if (
        not labels
        or not columns
        or (len(labels) == 1 and np.any(numbers(row[labels[0]] for row in sheet.head) % 1 > 0))
    ):
        raise InputError(
            f"{sheet.file} needs a column of CpG names or subject ids beside its columns of betas."
        )
    if cpgs_in_header:
        labels = labels[:100]
    elif (raw := [header[at] for at in columns if _INTENSITY.search(header[at])]) and _exceeds(
        sheet, columns
    ):
        raise InputError(
            f"{sheet.file} holds raw intensities ({examples(raw)}), not betas. "
            "Normalise them first, with minfi or sesame for example."
        )

    texts, values = _read_blocks(sheet, labels, columns, gaps)
    names = texts[cpg_column] if cpg_column is not None else texts[labels[0]]
    _to_betas(values, names, [header[column] for column in columns], sheet.file)
    axes = [] if cpg_column is not None else id_columns(header, texts)
    if not cpgs_in_header:
        names = axes[0].ids if axes else names
        axes.append(Axis([header[column] for column in columns]))
    return Table(sheet.file, header, values, axes, names, columns)


def _mostly_cpgs(names: list[str]) -> bool:
    sample = names[:: 1 + len(names) // 1000]
    return sum(bool(_CPG.fullmatch(name.strip())) for name in sample) >= max(1, len(sample) / 2)


def _cpg_column(sheet: Sheet) -> int | None:
    last = len(sheet.header) - 1
    places = [*range(min(last, 10)), last]
    return next((at for at in places if _mostly_cpgs([row[at] for row in sheet.head])), None)


def _holds_labels(sheet: Sheet, column: int, gaps: frozenset[str]) -> bool:
    cells = [cell for row in sheet.head[:8] if (cell := tidy(row[column])).casefold() not in gaps]
    return bool(_ANNOTATION.fullmatch(sheet.header[column])) or (
        bool(cells) and not any(map(is_number, cells))
    )


def _exceeds(sheet: Sheet, columns: list[int]) -> bool:
    return bool((numbers(row[column].strip() for row in sheet.head[:8] for column in columns) > 100).any())


def _read_blocks(
    sheet: Sheet, labels: list[int], columns: list[int], gaps: frozenset[str]
) -> tuple[dict[int, list[str]], Betas]:
    texts: dict[int, list[str]] = {column: [] for column in labels}
    parts = []
    wanted = np.zeros(len(sheet.header), dtype=bool)
    wanted[columns] = True
    codes = numbers(gaps)
    for block in sheet.blocks:
        cells = block.flatten().filter(pa.array(np.tile(wanted, len(block))))
        names = {at: [tidy(cell) for cell in pc.list_element(block, at).to_pylist()] for at in labels}
        try:
            values = _parse(cells, gaps).reshape(len(block), len(columns))
        except pa.ArrowInvalid as error:
            raise _no_number(sheet, block, columns, gaps) from error
        values[np.isin(values, codes[~np.isnan(codes)].astype(np.float32))] = np.nan
        named = np.array([any(row) for row in zip(*names.values(), strict=True)], dtype=bool)
        parts.append(values if named.all() else values[named])
        for at in labels:
            texts[at] += [name for name, kept in zip(names[at], named, strict=True) if kept]
    return texts, np.concatenate(parts)


def _parse(cells: pa.StringArray, gaps: frozenset[str]) -> Betas:
    """Try the cheap reading first: most matrices hold nothing but numbers and one spelling of a gap."""
    cells = pc.if_else(pc.is_in(cells, pa.array(["", "NA", "null"])), None, cells)
    try:
        # A failing cast is slow, so a few cells are tried before all of them.
        cells[:1000].cast(pa.float32())
        values = cells.cast(pa.float32())
    except pa.ArrowInvalid:
        cells = pc.utf8_lower(pc.utf8_trim_whitespace(cells))
        cells = pc.if_else(pc.is_in(cells, pa.array(sorted(gaps))), None, cells)
        values = pc.replace_substring(pc.replace_substring(cells, ",", "."), "\u2212", "-").cast(pa.float32())
    return np.array(values.to_numpy(zero_copy_only=False), dtype=np.float32)


def _no_number(sheet: Sheet, block: pa.ListArray, columns: list[int], gaps: frozenset[str]) -> InputError:
    odd = (
        f"{row[at][:40]!r} (row {row[0][:40]!r}, column {sheet.header[at]!r})"
        for row in block.to_pylist()
        for at in columns
        if (cell := row[at].strip().lower()) not in gaps and (not is_number(cell) or cell.endswith("%"))
    )
    return InputError(
        f"{sheet.file}: {next(odd, 'a cell')} is no beta. Correct it, or list it under missing_values."
    )


def _to_betas(values: Betas, rows: list[str], columns: list[str], file: str) -> None:
    """Convert M-values in place, and refuse whatever is neither betas nor M-values."""
    sample = values[:: 1 + values.size // 1_000_000]
    sample = sample[~np.isnan(sample)]
    if not sample.size:
        raise InputError(f"{file} holds only missing values. Use the file that holds the betas.")
    outside = np.mean((sample < 0) | (sample > 1))
    low, high = np.fmin.reduce(values, axis=None), np.fmax.reduce(values, axis=None)
    finite = sample[np.isfinite(sample)]
    if outside > 0.4 and np.unique(finite[finite < 0]).size > 2 and np.abs(finite).max() < 50:
        log.warning("%s holds M-values; converting them to betas.", file)
        with np.errstate(over="ignore"):
            np.exp2(np.negative(values, out=values), out=values)
        values += 1
        np.reciprocal(values, out=values)
    elif outside > 0.4 and low >= 0:
        raise InputError(
            f"{file} has values from {low:g} to {high:g}: raw intensities or percentages, not betas (0 to 1) "
            "or M-values. Normalise intensities first; divide percentages by 100."
        )
    # Batch correction leaves betas a little outside 0..1.
    elif low < -0.25 or high > 1.25:
        row, column = np.unravel_index(np.argmax((values < -0.25) | (values > 1.25)), values.shape)
        raise InputError(
            f"{file}: {values[row, column]:g} (row {rows[row]!r}, column {columns[column]!r}) is no beta, "
            "which lies in 0..1. Correct it, or list it under missing_values."
        )
