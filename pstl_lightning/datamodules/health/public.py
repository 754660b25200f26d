"""Find a cohort's file: on disk, or else at GEO by its accession."""

import gzip
import re
import zlib
from pathlib import Path

from pstl_lightning.downloads import cache_folder, download, site
from pstl_lightning.errors import InputError
from pstl_lightning.files import data_root, find_data

_ACCESSION = re.compile(r"GSE(\d+)(-GPL\d+)?")
_PREPARED = {
    "health/tcga_brca": "TCGA's breast tumours, at https://portal.gdc.cancer.gov/projects/TCGA-BRCA",
    "health/gse74193_brain": "GEO's series GSE74193, at https://www.ncbi.nlm.nih.gov/geo",
}
"""The folders that the shipped configs read, and where their data is published."""


def find_table(name: str, option: str) -> Path:
    """Return the file that ``option`` names. A local file wins over a download."""
    try:
        return find_data(name, option)
    except InputError:
        if accession := _ACCESSION.fullmatch(str(name).strip().upper()):
            return _series_matrix(accession)
        if origin := _PREPARED.get(Path(name).parent.as_posix()):
            raise InputError(
                f"{option}: {name} is not under {data_root()}, and cannot be downloaded. Make it from "
                f"{origin}, as docs/health.md describes. configs/health/quickstart.yaml needs no files."
            ) from None
        raise


def _series_matrix(accession: re.Match[str]) -> Path:
    number, file = accession[1], f"{accession[0]}_series_matrix.txt.gz"
    host = site("PSTL_GEO_MIRROR", "https://ftp.ncbi.nlm.nih.gov")
    url = f"{host}/geo/series/GSE{number[:-3]}nnn/GSE{number}/matrix/{file}"
    remedy = f"The accession must be a public one. Of several arrays name one, as in GSE{number}-GPL13534."
    return download(url, cache_folder() / "geo" / file, remedy, _is_series_matrix)


def _is_series_matrix(path: Path) -> bool:
    try:
        with gzip.open(path) as file:
            start = file.read(64)
            while file.read(2**24):  # The checksum comes last.
                pass
    except (OSError, EOFError, zlib.error):
        return False
    return b"!Series" in start
