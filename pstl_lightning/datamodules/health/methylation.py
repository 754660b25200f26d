"""Read a methylation matrix into betas, a block at a time, at four bytes a value."""

import logging
import re
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from pstl_lightning.datamodules.health.formats import geo_samples
from pstl_lightning.datamodules.health.matrix_layout import find_layout, names_cpgs
from pstl_lightning.datamodules.health.table import SUMMARY, Axis, Table, id_columns
from pstl_lightning.datamodules.tables.cells import MISSING_NUMBER, is_number, numbers, tidy
from pstl_lightning.datamodules.tables.sheets import Sheet
from pstl_lightning.errors import InputError

log = logging.getLogger(__name__)

Betas = NDArray[np.float32]
MOST_P = 0.05
"""The largest detection p-value of a probe that worked, as in GenomeStudio."""
_RNA_SAMPLES = re.compile(r'^!Sample_(type\t"?RNA|molecule_ch1\t"?[^\t]*RNA)', re.MULTILINE)


def looks_like_methylation(sheet: Sheet) -> bool:
    """Tell a methylation matrix from a survey by its CpG names or, without them, by its values."""
    if sheet.preamble or names_cpgs(sheet):
        return True
    values = numbers(cell.strip().replace(",", ".") for row in sheet.head[:8] for cell in row[1:])
    return len(sheet.header) > 20 and bool(((values > 0) & (values < 1)).sum() > 0.8 * len(values))


def read_methylation(sheet: Sheet, missing: Sequence[str] = (), declared: bool = False) -> Table:
    """Read betas or M-values, with CpGs in rows or in columns, and return betas.

    Numbers that are no betas and belong to no CpGs are M-values only if the user ``declared`` their kind.
    """
    if not sheet.head:
        raise InputError(
            f"{sheet.file} has a header and no rows. Give the file that holds the betas, "
            "which GEO may list as a supplement."
        )
    if sheet.preamble and not names_cpgs(sheet):
        _refuse_expression(sheet, declared)
    gaps = MISSING_NUMBER | {tidy(word).casefold() for word in missing}
    layout = find_layout(sheet, gaps)
    texts, values = _read_blocks(sheet, layout.names, layout.betas, layout.p_values, gaps)
    rows = layout.coordinates.names(texts) if layout.coordinates else texts[layout.names[0]]
    if not rows:
        raise InputError(
            f"{sheet.file}: no row has a name in the column {sheet.header[layout.names[0]]!r}. "
            "Put the CpG names or subject ids there."
        )
    columns = [layout.header[column] for column in layout.betas]
    _to_betas(values, rows, columns, sheet.file)
    axes = [] if layout.cpgs_in_rows else id_columns(layout.header, texts)
    if not layout.cpgs_in_header:
        rows = axes[0].ids if axes else rows
        axes += [Axis(columns), *_geo_titles(sheet, columns)]
    return Table(sheet.file, layout.header, values, axes, rows, layout.betas)


def _refuse_expression(sheet: Sheet, declared: bool) -> None:
    """Refuse a GEO series of RNA. Its log ratios would pass for M-values."""
    values = numbers(cell.strip() for row in sheet.head for cell in row[1:])
    no_betas = ((values < -0.25) | (values > 1.25)).sum() > np.isfinite(values).sum() / 10
    is_rna = _RNA_SAMPLES.search(sheet.preamble)
    if is_rna or (no_betas and not declared):
        otherwise = "" if is_rna else " If they are M-values, set kind to methylation."
        raise InputError(
            f"{sheet.file} looks like a series of gene expression: its rows, such as {sheet.head[0][0]!r}, "
            f"are no CpGs. Give a series of methylation.{otherwise}"
        )


def _geo_titles(sheet: Sheet, accessions: list[str]) -> list[Axis]:
    """Return the samples' titles as further ids, if a series matrix has them."""
    samples = geo_samples(sheet.preamble, sheet.file) if sheet.preamble else None
    if samples is None or "title" not in samples:
        return []
    titles = dict(samples.iloc[:, [0, list(samples).index("title")]].to_numpy())
    return [Axis([titles.get(accession, "") for accession in accessions], name="title")]


def _read_blocks(
    sheet: Sheet, labels: list[int], columns: list[int], p_values: Mapping[int, int], gaps: frozenset[str]
) -> tuple[dict[int, list[str]], Betas]:
    texts: dict[int, list[str]] = {column: [] for column in labels}
    parts, failed = [], 0
    read = np.array(sorted({*columns, *p_values.values()}))
    betas, tested, tests = (
        np.searchsorted(read, [*wanted]) for wanted in (columns, p_values, p_values.values())
    )
    codes = [code for code in numbers(gaps).astype(np.float32) if not np.isnan(code)]
    for block in sheet.blocks():
        try:
            values = _parse(block, len(sheet.header), read, gaps)
        except pa.ArrowInvalid as error:
            raise _no_number(sheet, block, read, gaps) from error
        for code in codes:
            values[values == code] = np.nan
        if p_values:
            undetected = values[:, tests] > MOST_P
            values[:, tested] = np.where(undetected, np.nan, values[:, tested])
            values, failed = values[:, betas], failed + int(undetected.sum())
        names = {
            at: [tidy(cell).strip('"') for cell in pc.list_element(block, at).to_pylist()] for at in labels
        }
        rows = zip(*names.values(), strict=True)
        named = np.array([any(row) and not SUMMARY.fullmatch(row[0]) for row in rows], dtype=bool)
        if np.isfinite(values[~named]).any():
            log.warning(
                "%s: leaving out %d row(s): summaries, or without a name.", sheet.file, (~named).sum()
            )
        parts.append(values if named.all() else values[named])
        for at in labels:
            texts[at] += [name for name, kept in zip(names[at], named, strict=True) if kept]
    if failed:
        log.warning(
            "%s: %d betas have a detection p-value over %g, and count as missing.", sheet.file, failed, MOST_P
        )
    # Each part is freed once copied, where concatenate would hold the matrix twice.
    matrix = np.empty((end := sum(map(len, parts)), len(columns)), np.float32)
    while parts:
        start = end - len(parts[-1])
        matrix[start:end], end = parts.pop(), start
    return texts, matrix


def _parse(block: pa.ListArray, width: int, columns: NDArray[np.intp], gaps: frozenset[str]) -> Betas:
    """Try the cheap reading first: most matrices hold nothing but numbers and one spelling of a gap."""
    cells = block.flatten()
    wanted = np.zeros((len(block), width), dtype=bool)
    wanted[:, columns] = True
    # Arrow's cast passes over nulls, so masking the other cells spares copies of the text.
    short = np.flatnonzero(wanted.ravel() & (pc.binary_length(cells).to_numpy() < 5))
    wanted.flat[short] = ~pc.is_in(cells.take(short), pa.array(["", "NA", "null"])).to_numpy(False)
    cells = pa.Array.from_buffers(
        cells.type, len(cells), [pa.array(wanted.ravel()).buffers()[1], *cells.buffers()[1:]]
    )
    try:
        # A failing cast is slow, so a few cells are tried before all of them.
        cells[:1000].cast(pa.float32())
        values = cells.cast(pa.float32())
    except pa.ArrowInvalid:
        cells = pc.utf8_lower(pc.utf8_trim(cells, ' \t\xa0"'))
        cells = pc.if_else(pc.is_in(cells, pa.array(sorted(gaps))), None, cells)
        values = pc.replace_substring(pc.replace_substring(cells, ",", "."), "\u2212", "-").cast(pa.float32())
    found: Betas = values.to_numpy(zero_copy_only=False).reshape(wanted.shape)
    adjacent = columns[-1] - columns[0] < len(columns)
    return found[:, columns[0] : columns[-1] + 1].copy() if adjacent else found.take(columns, axis=1)


def _no_number(
    sheet: Sheet, block: pa.ListArray, columns: NDArray[np.intp], gaps: frozenset[str]
) -> InputError:
    odd = (
        f"{row[at][:40]!r} (row {row[0][:40]!r}, column {sheet.header[at]!r})"
        for row in block.to_pylist()
        for at in columns
        if (cell := row[at].strip(' "').lower()) not in gaps and (not is_number(cell) or cell.endswith("%"))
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
