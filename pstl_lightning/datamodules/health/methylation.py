"""Read a methylation matrix into betas, a block at a time, at four bytes a value."""

import logging
import re
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from pstl_lightning.datamodules.health.formats import geo_samples
from pstl_lightning.datamodules.health.table import SUMMARY, Axis, Table, id_columns
from pstl_lightning.datamodules.tables.cells import MISSING_NUMBER, examples, is_number, numbers, tidy
from pstl_lightning.datamodules.tables.sheets import Sheet
from pstl_lightning.errors import InputError

log = logging.getLogger(__name__)

Betas = NDArray[np.float32]
CPG = re.compile(r"(cg|cpg[\W_]?)\d+(_\w+)?|ch\.\w+\.\w+|chr\w+[:_.-]\d+([:_.-]\d+)?", re.IGNORECASE)
MOST_P = 0.05
"""The largest detection p-value of a probe that worked, as in GenomeStudio."""
_P_VALUE = re.compile(
    r"[\W_]*(detection[\W_]*p([\W_]?val(ue)?s?)?|(?<![a-z])p[\W_]?val(ue)?s?)(\W\d+)?$", re.I
)
_ANNOTATION = re.compile(
    r".*(detection|p[\W_]?val).*|unnamed: \d+|chr|chrom(osome)?|pos(ition)?|start|end|mapinfo|index|targetid"
    r"|genomic.coordinate|gene([\W_]?(name|symbol|id))?|",
    re.IGNORECASE,
)
_BETA_SUFFIX = re.compile(r"[\W_](avg[\W_])?beta$", re.IGNORECASE)
_INTENSITY = re.compile(r"signal|intensit|methylated", re.IGNORECASE)


def looks_like_methylation(sheet: Sheet) -> bool:
    """Tell a methylation matrix from a survey by its CpG names or, without them, by its values."""
    if sheet.preamble or _mostly_cpgs(sheet.header) or _cpg_column(sheet) is not None:
        return True
    values = numbers(cell.strip().replace(",", ".") for row in sheet.head[:8] for cell in row[1:])
    return len(sheet.header) > 20 and bool(((values > 0) & (values < 1)).sum() > 0.8 * len(values))


def read_methylation(sheet: Sheet, missing: Sequence[str] = ()) -> Table:
    """Read betas or M-values, with CpGs in rows or in columns, and return betas."""
    if not sheet.head:
        raise InputError(
            f"{sheet.file} has a header and no rows. Give the file that holds the betas, "
            "which GEO may list as a supplement."
        )
    header = [_BETA_SUFFIX.sub("", name) for name in sheet.header]
    cpg_column, cpgs_in_header = _cpg_column(sheet), _mostly_cpgs(header)
    if cpg_column is not None and cpgs_in_header:
        raise InputError(
            f"{sheet.file}: the orientation is ambiguous, since both the header ({examples(header[1:])}) and "
            f"the rows ({examples(row[cpg_column] for row in sheet.head)}) name CpGs. One must name subjects."
        )
    gaps = MISSING_NUMBER | {tidy(word).casefold() for word in missing}
    if cpgs_in_header:
        labels = [column for column, name in enumerate(header) if not CPG.fullmatch(name)]
    else:
        # A GenomeStudio report has intensities and more beside each sample's AVG_Beta.
        report = {at for at, name in enumerate(sheet.header) if name.casefold().endswith(".avg_beta")}
        labels = [
            at
            for at in range(len(header))
            if (at not in report if report else _holds_labels(sheet, at, gaps))
        ]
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

    if cpg_column is not None:
        labels = [cpg_column]
    p_values = {} if cpgs_in_header else _p_value_columns(header, columns)
    texts, values = _read_blocks(sheet, labels, columns, p_values, gaps)
    if not (names := texts[labels[0]]):
        raise InputError(
            f"{sheet.file}: no row has a name in the column {sheet.header[labels[0]]!r}. "
            "Put the CpG names or subject ids there."
        )
    _to_betas(values, names, [header[column] for column in columns], sheet.file)
    axes = [] if cpg_column is not None else id_columns(header, texts)
    if not cpgs_in_header:
        names = axes[0].ids if axes else names
        ids = [header[column] for column in columns]
        axes.append(Axis(ids))
        if sheet.preamble:
            samples = geo_samples(sheet.preamble, sheet.file)
            if "title" in samples:
                titles = dict(samples.iloc[:, [0, list(samples).index("title")]].to_numpy())
                axes.append(Axis([titles.get(name, "") for name in ids], name="title"))
    return Table(sheet.file, header, values, axes, names, columns)


def _p_value_columns(header: list[str], columns: list[int]) -> dict[int, int]:
    """Return each sample's column of detection p-values: the one named for it, else the one after it."""
    samples, found = {header[column]: column for column in columns}, {}
    for at, name in enumerate(header):
        if hit := _P_VALUE.search(name):
            sample = samples.get(name[: hit.start()], at - 1)
            found[sample] = at
    return {sample: found[sample] for sample in columns if sample in found}


def _mostly_cpgs(names: list[str]) -> bool:
    sample = names[:: 1 + len(names) // 1000]
    return sum(bool(CPG.fullmatch(name.strip())) for name in sample) >= max(1, len(sample) / 2)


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
