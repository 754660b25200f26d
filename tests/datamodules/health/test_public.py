"""GEO accessions, from a server that the tests start, and the simulated cohort."""

import gzip

import numpy as np
import pytest
from sklearn.linear_model import RidgeCV

from pstl_lightning import HealthDataModule, InputError, SimulatedCohortDataModule
from tests.datamodules.health.test_formats import series_matrix
from tests.health_samples import Study

URL = "/geo/series/GSE41nnn/GSE41169/matrix/GSE41169_series_matrix.txt.gz"


@pytest.fixture
def series(tmp_path):
    study = Study.simulate(tmp_path, subjects=12)
    return gzip.compress(
        (tmp_path / series_matrix(study, [f"age: {20 + at}" for at in range(12)])).read_bytes()
    )


@pytest.mark.parametrize(
    ("accession", "url"),
    [
        ("GSE41169", URL),
        ("gse12-GPL8490", "/geo/series/GSEnnn/GSE12/matrix/GSE12-GPL8490_series_matrix.txt.gz"),
    ],
)
def test_an_accession_is_fetched_once_for_both_files(mirror, series, accession, url):
    mirror.files[url] = series
    cohort = HealthDataModule(accession, accession).cohort
    assert sorted(cohort.outcomes[:, 0]) == list(range(20, 32)) and len(cohort.features.names) == 30
    assert mirror.asked == [url]


@pytest.mark.parametrize("fault", ["absent", "cut", "page", "short"])
def test_a_bad_download_is_refused_and_not_kept(mirror, series, fault):
    if fault != "absent":
        mirror.files[URL] = {"page": b"<html>Sign in</html>", "short": series[:-9]}.get(fault, series)
    mirror.cut = {URL} if fault == "cut" else set()
    with pytest.raises(InputError, match=r"Cannot download .*GSE41169_series_matrix.*GSE41169-GPL"):
        HealthDataModule("GSE41169", "GSE41169").setup("fit")
    mirror.files, mirror.cut = {URL: series}, set()
    assert len(HealthDataModule("GSE41169", "GSE41169").cohort.subjects) == 12


def test_a_series_comes_through_a_503_and_a_cut_connection(mirror, series):
    mirror.files[URL] = series
    mirror.faults = [503, "cut"]
    assert len(HealthDataModule("GSE41169", "GSE41169").cohort.subjects) == 12


def test_a_shipped_configs_missing_file_says_where_its_data_is(mirror):
    with pytest.raises(InputError, match=r"health/tcga_brca/survey\.csv .*portal\.gdc\.cancer\.gov"):
        HealthDataModule("health/tcga_brca/survey.csv").setup("fit")


@pytest.mark.parametrize("table", ["survey", "methylation"])
def test_both_simulated_tables_predict_the_outcomes(mirror, table):
    data = SimulatedCohortDataModule(table, subjects=300, cpgs=300)
    data.setup("fit")
    fitted = RidgeCV(np.geomspace(0.01, 1e4, 13)).fit(*data.arrays("training"))
    assert 0.15 < fitted.score(*data.arrays("held_out")) < 0.95 and not mirror.asked
