"""Tell from a matrix's first rows which columns name its sites or subjects, and which hold betas."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from pstl_lightning.datamodules.tables.cells import is_number, numbers, tidy
from pstl_lightning.datamodules.tables.names import bare, without_point
from pstl_lightning.datamodules.tables.sheets import Sheet
from pstl_lightning.errors import InputError, listed

CPG = re.compile(r"(cg|cpg[\W_]?)\d+(_\w+)?|ch\.\w+\.\w+|chr\w+[:_.-]\d+([:_.-]\d+)?", re.IGNORECASE)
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
_CHROMOSOME = re.compile(r"chr(\d+|[xym]|mt)", re.IGNORECASE)
_CHROMOSOME_NAME = re.compile(r"chr|chrom(osome)?|seqnames?|contig")
_START_NAME = re.compile(r"(chrom)?start(pos(ition)?)?|pos(ition)?|mapinfo|bp|base|(genomic)?coord(inate)?")
_EXTENT_NAME = re.compile(r"(chrom)?end(pos(ition)?)?|stop|width|strand")
_MOST_NAME_COLUMNS = 100


@dataclass(frozen=True)
class Coordinates:
    """The columns that name each site by its place in the genome."""

    chromosome: int
    start: int
    extent: list[int]
    """Such as the end and the strand."""

    @property
    def columns(self) -> list[int]:
        return [self.chromosome, self.start, *self.extent]

    def names(self, texts: Mapping[int, list[str]]) -> list[str]:
        """Return names such as ``chr1:10468``. Sites that start at one place keep their extent too."""
        chromosomes = (re.sub("(?i)^chr", "", without_point(cell)) for cell in texts[self.chromosome])
        starts = [f"chr{it}:{_position(at)}" for it, at in zip(chromosomes, texts[self.start], strict=True)]
        counts = Counter(starts)
        return [
            ":".join([name, *(texts[at][row] for at in self.extent)]) if counts[name] > 1 else name
            for row, name in enumerate(starts)
        ]


@dataclass(frozen=True)
class MatrixLayout:
    """Where a matrix has what, as places in its ``header``."""

    header: list[str]
    names: list[int]
    """The columns that may name the rows."""
    betas: list[int]
    p_values: dict[int, int]
    """For a column of betas, that of its detection p-values."""
    cpgs_in_header: bool = False
    cpgs_in_rows: bool = False
    coordinates: Coordinates | None = None


def names_cpgs(sheet: Sheet) -> bool:
    """Tell whether the header or the rows name CpGs, by their probes or their places."""
    return _mostly_cpgs(sheet.header) or _cpg_column(sheet) is not None or _coordinates(sheet) is not None


def find_layout(sheet: Sheet, gaps: frozenset[str]) -> MatrixLayout:
    """Return the layout of a matrix in which ``gaps`` stand for missing betas."""
    header = [_BETA_SUFFIX.sub("", name) for name in sheet.header]
    cpg_column = _cpg_column(sheet)
    if _mostly_cpgs(header):
        if cpg_column is not None:
            raise InputError(
                f"{sheet.file}: the orientation is ambiguous, since both the header "
                f"({listed(header[1:], 3, quoted=True)}) and the rows ({sheet.head[0][cpg_column]!r}) name "
                "CpGs. One must name subjects."
            )
        others = [column for column, name in enumerate(header) if not CPG.fullmatch(name)]
        betas = _beside(sheet, others)
        return MatrixLayout(header, others[:_MOST_NAME_COLUMNS], betas, {}, cpgs_in_header=True)

    coordinates = _coordinates(sheet)
    places = coordinates.columns if coordinates else []
    others = sorted({*_without_betas(sheet, gaps), *places, cpg_column or 0})
    betas = _beside(sheet, others)
    _refuse_intensities(sheet, betas)
    p_values = _p_value_columns(header, betas)
    if cpg_column is not None:
        return MatrixLayout(header, [cpg_column], betas, p_values, cpgs_in_rows=True)
    if coordinates is not None:
        return MatrixLayout(header, places, betas, p_values, cpgs_in_rows=True, coordinates=coordinates)
    return MatrixLayout(header, others, betas, p_values)


def _mostly_cpgs(names: list[str]) -> bool:
    sample = names[:: 1 + len(names) // 1000]
    return sum(bool(CPG.fullmatch(name.strip())) for name in sample) >= max(1, len(sample) / 2)


def _cpg_column(sheet: Sheet) -> int | None:
    last = len(sheet.header) - 1
    places = [*range(min(last, 10)), last]
    return next((at for at in places if _mostly_cpgs([row[at] for row in sheet.head])), None)


def _coordinates(sheet: Sheet) -> Coordinates | None:
    """Find the chromosomes by their column's name or by their own, and the positions beside them."""
    if not sheet.head:
        return None
    names = [bare(name) for name in sheet.header[:10]]
    first = [tidy(cell) for cell in sheet.head[0][:10]]
    chromosomes = [
        at
        for at, name in enumerate(names)
        if _CHROMOSOME_NAME.fullmatch(name) or _CHROMOSOME.fullmatch(first[at])
    ]
    if not chromosomes:
        return None
    starts = [at for at, name in enumerate(names) if _START_NAME.fullmatch(name)]
    starts += [at for at in [chromosomes[0] + 1] if at < len(first) and first[at].isdecimal()]
    if not starts:
        return None
    extent = [at for at, name in enumerate(names) if _EXTENT_NAME.fullmatch(name) and at != starts[0]]
    return Coordinates(chromosomes[0], starts[0], extent)


def _position(cell: str) -> str:
    """R writes 100000 as ``1e+05``."""
    return f"{float(cell):.0f}" if re.fullmatch(r"\d+(\.0+|(\.\d+)?[eE]\+?\d+)", cell) else cell


def _without_betas(sheet: Sheet, gaps: frozenset[str]) -> list[int]:
    """Return the columns of names and annotations. A GenomeStudio report has all but its AVG_Beta there."""
    is_average = [name.casefold().endswith(".avg_beta") for name in sheet.header]
    if any(is_average):
        return [column for column, average in enumerate(is_average) if not average]
    return [column for column in range(len(sheet.header)) if _annotates(sheet, column, gaps)]


def _annotates(sheet: Sheet, column: int, gaps: frozenset[str]) -> bool:
    if _ANNOTATION.fullmatch(sheet.header[column]):
        return True
    cells = [cell for row in sheet.head[:8] if (cell := tidy(row[column])).casefold() not in gaps]
    return bool(cells) and not any(map(is_number, cells))


def _beside(sheet: Sheet, others: list[int]) -> list[int]:
    """Return the columns of betas, which are all but the ``others``."""
    betas = sorted(set(range(len(sheet.header))) - set(others))
    only_fractions = len(others) == 1 and np.any(numbers(row[others[0]] for row in sheet.head) % 1 > 0)
    if not others or not betas or only_fractions:
        raise InputError(
            f"{sheet.file} needs a column of CpG names or subject ids beside its columns of betas."
        )
    return betas


def _refuse_intensities(sheet: Sheet, columns: list[int]) -> None:
    raw = [sheet.header[at] for at in columns if _INTENSITY.search(sheet.header[at])]
    if raw and (numbers(row[at].strip() for row in sheet.head[:8] for at in columns) > 100).any():
        raise InputError(
            f"{sheet.file} holds raw intensities ({listed(raw, 3, quoted=True)}), not betas. "
            "Normalise them first, with minfi or sesame for example."
        )


def _p_value_columns(header: list[str], columns: list[int]) -> dict[int, int]:
    """Return each sample's column of detection p-values: the one named for it, else the one after it."""
    samples = {header[column]: column for column in columns}
    found = {}
    for at, name in enumerate(header):
        if hit := _P_VALUE.search(name):
            found[samples.get(name[: hit.start()], at - 1)] = at
    return {sample: found[sample] for sample in columns if sample in found}
