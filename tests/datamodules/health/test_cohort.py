import csv
import gzip
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from pstl_lightning.datamodules.health.cohort import Reading, read_cohort, read_new_subjects
from pstl_lightning.datamodules.health.subject_ids import TCGA_PATTERN, IdRules, match
from pstl_lightning.datamodules.health.tables import sheets, table
from pstl_lightning.errors import InputError
from tests.health_samples import Study


@pytest.fixture
def study(tmp_path):
    return Study.simulate(tmp_path, subjects=12)


def read(study, features="methylation.csv", outcomes="outcomes.csv", **options):
    ids = IdRules(**{key: options.pop(key) for key in list(options) if key in IdRules.__annotations__})
    return read_cohort(study.folder / features, study.folder / outcomes, Reading(ids=ids, **options))


def betas_of(cohort):
    return pd.DataFrame(cohort.features.values[cohort.rows], cohort.subjects, cohort.features.names)


def geo(frame, path):
    ids = "\t".join(f'"{name}"' for name in frame.columns)
    ages = "\t".join(f'"age: {30 + at}"' for at in range(frame.shape[1]))
    body = frame.to_csv(sep="\t", index_label="ID_REF", quoting=csv.QUOTE_NONNUMERIC)
    with gzip.open(path, "wt") as file:
        file.write(
            f'!Series_title\t"A, b"\n\n!Sample_geo_accession\t{ids}\n!Sample_characteristics_ch1\t{ages}\n'
        )
        file.write(f"!series_matrix_table_begin\n{body}!series_matrix_table_end\n")


def with_p_values(frame, path):
    columns = {}
    for name in frame:
        columns |= {f"{name}.AVG_Beta": frame[name], f"{name}.Detection Pval": 0.001}
    pd.DataFrame(columns).assign(CHR="7", Symbol="TP53").to_csv(path, sep="\t", index_label="TargetID")


def workbook(frame, path):
    with pd.ExcelWriter(path) as book:
        pd.DataFrame({"Read me": ["Exported by the lab"]}).to_excel(book, sheet_name="Notes")
        frame.to_excel(book, sheet_name="Data", startrow=2)


def mangled(frame):
    return frame.rename(columns=lambda name: "X" + name.replace("-", "."))


# Each writes a table of CpGs by subjects, or of subjects by outcomes.
WRITERS = {
    "tabs.csv": lambda frame, path: frame.to_csv(path, sep="\t"),
    "packed.CSV.GZ": lambda frame, path: frame.to_csv(path, compression="gzip"),
    "german.csv": lambda frame, path: frame.to_csv(path, sep=";", decimal=",", na_rep="NA"),
    "quoted_commas.csv": lambda frame, path: frame.to_csv(path, decimal=",", na_rep="#N/A"),
    "windows.csv": lambda frame, path: frame.to_csv(path, encoding="utf-8-sig", lineterminator="\r\n"),
    "r_short_header.txt": lambda frame, path: frame.to_csv(
        path, sep=" ", index_label=False, quoting=csv.QUOTE_NONNUMERIC
    ),
    "row_numbers.csv": lambda frame, path: frame.reset_index().to_csv(path),
    "titled.csv": lambda frame, path: path.write_text(f"Our cohort, 2024\n\n{frame.to_csv()}\n,,\nA note\n"),
    "transposed.csv": lambda frame, path: frame.T.to_csv(path),
    "book.xlsx": workbook,
    "arrow.parquet": lambda frame, path: frame.to_parquet(path),
    "transposed.parquet": lambda frame, path: frame.T.to_parquet(path),
}
MATRIX_WRITERS = WRITERS | {
    "series_matrix.txt.gz": geo,
    "genome_studio.txt": with_p_values,
    "r_mangled.csv": lambda frame, path: mangled(frame).to_csv(path),
    "m_values.csv": lambda frame, path: np.log2(frame / (1 - frame)).to_csv(path),
}


@pytest.mark.parametrize("name", MATRIX_WRITERS)
def test_every_layout_of_a_matrix_gives_the_same_betas(study, name):
    study.betas.iloc[2, 5] = np.nan
    MATRIX_WRITERS[name](study.betas[::-1].T, study.folder / name)
    found = betas_of(read(study, name))
    assert (list(found.index), list(found)) == (list(study.betas.index), list(study.betas))
    np.testing.assert_allclose(found, study.betas, atol=1e-6)


@pytest.mark.parametrize("name", WRITERS)
def test_every_layout_of_the_outcomes_gives_the_same_numbers(study, name):
    WRITERS[name](study.outcomes[::-1], study.folder / name)
    cohort = read(study, outcomes=name)
    assert (cohort.subjects, cohort.outcome_names) == (list(study.outcomes.index), ["height", "weight"])
    np.testing.assert_allclose(cohort.outcomes, study.outcomes)


@pytest.mark.parametrize("name", ["series_matrix.txt.gz", "german.csv", "transposed.csv"])
def test_a_matrix_of_many_blocks_is_read_whole(study, name, monkeypatch):
    monkeypatch.setattr(sheets, "_BLOCK_CHARACTERS", 200)
    MATRIX_WRITERS[name](study.betas.T, study.folder / name)
    np.testing.assert_allclose(betas_of(read(study, name)), study.betas, atol=1e-6)


def test_rows_may_be_longer_than_the_csv_modules_longest_cell(study):
    header = ",".join(f"cg{at:08d}" for at in range(15_000))
    rows = "".join(f"{name}{',0.25' * 15_000}\n" for name in study.betas.index)
    (study.folder / "wide.csv").write_text(f"id,{header}\n{rows}")
    assert read(study, "wide.csv").features.values.shape == (12, 15_000)


@pytest.mark.parametrize(
    "gap", ["", "NA", "n/a", " NaN", "null", ".", "None", "[Not Available]", "-999", "lost"]
)
def test_spellings_of_a_missing_value(study, gap):
    study.betas, study.outcomes = study.betas.astype(object), study.outcomes.astype(object)
    study.betas.iloc[1, 4] = study.outcomes.iloc[1, 0] = gap
    cohort = read(study.save(), missing_values=("Lost",))
    assert np.argwhere(betas_of(cohort).isna()).tolist() == [[1, 4]]
    assert np.flatnonzero(np.isnan(cohort.outcomes[:, 0])).tolist() == [1]


def test_a_series_matrix_gives_its_characteristics_as_outcomes(study):
    geo(study.betas.T, study.folder / "geo.txt.gz")
    cohort = read(study, "geo.txt.gz", "geo.txt.gz")
    assert (cohort.outcome_names, cohort.outcomes[:, 0].tolist()) == (["age"], list(range(30, 42)))


def test_only_shared_subjects_are_joined_and_their_number_is_said(study, caplog):
    study.betas, study.outcomes = study.betas[2:], study.outcomes[:-3]
    cohort = read(study.save())
    assert cohort.subjects == list(study.betas.index[:-3])
    np.testing.assert_allclose(cohort.outcomes, study.outcomes.loc[cohort.subjects])
    assert "7 subjects matched by id, of 10 there and 9 in" in caplog.text


def test_row_numbers_never_outvote_ids(study):
    study.survey[2:].reset_index().to_csv(study.folder / "survey.csv", index_label="no")
    study.outcomes[::-1].reset_index().to_csv(study.folder / "outcomes.csv", index_label="no")
    cohort = read(study, "survey.csv")
    assert cohort.features.names == ["parent_height", "diet"]
    assert (
        [cohort.features.ids[row] for row in cohort.rows] == cohort.subjects == list(study.survey.index[2:])
    )
    assert cohort.outcome_names == ["height", "weight"]


def test_tables_without_ids_are_not_joined_by_position(study):
    study.survey.reset_index(drop=True).to_csv(study.folder / "survey.csv")
    study.outcomes.reset_index(drop=True).to_csv(study.folder / "outcomes.csv")
    with pytest.raises(InputError, match="Row numbers are no ids"):
        read(study, "survey.csv")


def test_ids_from_one_up_need_a_name_and_never_match_a_column_of_ages(study):
    study.betas.index = range(1, 13)
    study.outcomes = pd.DataFrame({"age": range(14, 2, -1)}, pd.RangeIndex(1, 13, name="child"))
    assert read(study.save()).outcomes[:, 0].tolist() == [14, 5, 4, 3, 13, 12, 11, 10, 9, 8, 7, 6]
    study.outcomes.index.name = None
    with pytest.raises(InputError, match="name their column with id_column"):
        read(study.save())


def test_exact_ids_win_over_loose_ones():
    assert match(["7", "007", "A-1", "9_b", "c"], ["007", "a.1", "7", "X9_B"]) == [2, 0, 1, 3, None]
    assert match(["7"], ["007"]) == [0]
    assert match(["A-1"], ["A.1", "a_1"]) == [None]


def test_a_survey_loses_its_copy_of_an_outcome(study):
    study.survey["Height"] = study.outcomes["height"]
    assert read(study.save(), "survey.csv").features.names == ["parent_height", "diet"]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (['"1,234.5"', '"2,000"', "3"], [1234.5, 2000, 3]),
        (['"1.234,5"', '"2,125"', "3"], [1234.5, 2.125, 3]),
        (["\u22121.5", "(2.5)", "50%"], [-1.5, -2.5, 0.5]),
        (["Yes", "no", "TRUE"], [1, 0, 1]),
    ],
)
def test_spellings_of_a_number(study, cells, expected):
    rows = "".join(f"{name},{cell}\n" for name, cell in zip(study.betas.index, cells, strict=False))
    (study.folder / "outcomes.csv").write_text(f"id,value\n{rows}")
    assert read(study).outcomes[:, 0].tolist() == expected


def test_a_matrix_without_cpg_names_is_oriented_by_its_ids(study):
    study.betas.columns = [f"site {at}" for at in range(30)]
    study.betas.to_csv(study.folder / "rows.csv")
    for name, options in (("rows.csv", {}), ("methylation.csv", {"kind": "methylation"})):
        np.testing.assert_allclose(betas_of(read(study.save(), name, **options)), study.betas, atol=1e-6)


def test_an_ambiguous_orientation_is_refused_until_the_user_settles_it(study):
    square = pd.DataFrame(study.betas.to_numpy()[:, :12], study.betas.index, study.betas.index)
    square.to_csv(study.folder / "square.csv", index_label="")
    with pytest.raises(InputError, match=r"ambiguous.*'90.s000'.*subjects_in"):
        read(study, "square.csv")
    found = betas_of(read(study, "square.csv", kind="methylation", subjects_in="columns"))
    np.testing.assert_allclose(found, square.T, atol=1e-6)


def put(frame, value):
    frame = frame.astype(object)
    frame.iloc[3, 1] = value
    return frame


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("betas", lambda frame: pd.concat([frame, frame[3:4]]), "duplicate ids.*'90-S003'"),
        ("outcomes", lambda frame: pd.concat([frame, frame[3:4]]), "duplicate ids.*'90-S003'"),
        ("outcomes", lambda frame: frame.rename({"90-S004": "90.s003"}), "duplicate ids.*'90.s003'"),
        ("outcomes", lambda frame: frame.rename("P{}".format), "share no subject ids.*'90-S011'.*'P90-S000'"),
        ("betas", lambda frame: frame.rename(columns={"cg00000001": "cg00000002"}), "repeats.*cg00000002"),
        ("betas", lambda frame: (frame * 20_000).round(), "raw intensities"),
        ("betas", lambda frame: 6 + frame * 9, "raw intensities"),
        ("betas", lambda frame: put(frame, -9), "-9 .row 'cg00000001', column '90-S003'. is no beta"),
        ("betas", lambda frame: put(frame, "failed"), "'failed' .row 'cg00000001', column '90-S003'"),
        ("outcomes", lambda frame: put(frame, "<5"), "'<5' .subject '90-S003', column 'weight'"),
        ("outcomes", lambda frame: frame.map(lambda _: "1,234"), "decimals or thousands"),
        ("outcomes", lambda frame: frame[:0], "header and no rows"),
    ],
)
def test_a_faulty_table_is_refused_with_an_example(study, part, change, message):
    setattr(study, part, change(getattr(study, part)))
    with pytest.raises(InputError, match=message):
        read(study.save())


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("empty.csv", b"", "holds no table"),
        ("latin.csv", "id,größe\na,1\n".encode("latin-1"), "not UTF-8"),
        ("cut.csv", b"id,a,b\nx,1,2\ny,1,2\nw,1,2\nz,1", "'z' has 2 cells and the header 3"),
        ("cut.csv.gz", gzip.compress(b"id,a\nx,1\n" * 50, mtime=0)[:-12], "cannot be read"),
        ("broken.xlsx", b"id,a\n", "cannot be read"),
        ("broken.parquet", b"id,a\n", "cannot be read"),
        ("old.xls", b"", "Save the table as CSV"),
        ("bare.csv", b"90-S000,90-S001\n0.1,0.2\n0.3,0.4\n", "no column of subject ids"),
    ],
)
def test_a_faulty_file_is_refused_by_name(study, name, content, message):
    (study.folder / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(study, name)


def test_a_survey_past_the_limit_is_refused(study, monkeypatch):
    monkeypatch.setattr(table, "MAX_CELLS", 20)
    with pytest.raises(InputError, match="over 20 cells"):
        read(study, "survey.csv")


def test_the_readers_do_not_load_torch():
    code = "import sys, pstl_lightning.datamodules.health.cohort; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize(
    ("name", "shape", "first"),
    [
        ("GSE41169_series_matrix.txt", (5, 37), ("GSM1009660", "cg00000029", 0.4549308)),
        ("GSE158089_series_matrix.txt.gz", (14, 6), ("GSM4790703", "cg00000029", 0.799643689)),
        ("GSE50660_matrix_processed.csv", (464, 30), ("Sample 1", "cg08151063", 0.08232)),
        ("GSE138279_betas.csv", (65, 30), ("7959804099_R02C01", "cg13869341", 0.78104269)),
    ],
)
def test_published_matrices(real_data, name, shape, first):
    records = read_new_subjects(real_data / "health/formats" / name, Reading(), [])
    assert records.values.shape == shape
    assert (records.ids[0], records.names[0], records.values[0, 0]) == (*first[:2], pytest.approx(first[2]))


def test_published_intensities_are_refused(real_data):
    with pytest.raises(InputError, match="raw intensities"):
        read_new_subjects(real_data / "health/formats/GSE73745_signal_intensities.txt", Reading(), [])


def test_tcga_as_published_joins_with_the_pattern_that_the_refusal_gives(real_data):
    folder = real_data / "health/tcga_brca"
    matrix, clinical, proteins = sorted((folder / "as_published").iterdir())
    with pytest.raises(InputError, match="share no subject ids") as refusal:
        read_cohort(matrix, proteins, Reading())
    assert TCGA_PATTERN in str(refusal.value)
    reading = Reading(ids=IdRules(id_pattern=TCGA_PATTERN))
    published = read_cohort(matrix, proteins, reading)
    assert published.outcomes.shape == (402, 171)
    assert published.outcomes[published.subjects.index("TCGA.C8.A138"), 0] == 0.357975476267505
    assert len(read_cohort(clinical, proteins, reading).subjects) == 403
    cleaned = pd.read_csv(folder / "methylation.csv.gz", index_col=0).T
    found = betas_of(read_cohort(matrix, folder / "outcomes.csv", reading))
    np.testing.assert_allclose(found, cleaned.loc[found.index, found.columns], atol=1e-5)
