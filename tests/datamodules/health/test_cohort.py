import csv
import gzip
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from pstl_lightning.datamodules.health.cohort import Reading, read_cohort, read_new_subjects
from pstl_lightning.datamodules.health.subject_ids import TCGA_PATTERN, IdRules
from pstl_lightning.datamodules.tables import sheets
from pstl_lightning.datamodules.tables.names import match
from pstl_lightning.errors import InputError
from tests.health_samples import Study, betas_of, inputs_of, read


@pytest.fixture
def study(tmp_path):
    return Study.simulate(tmp_path, subjects=12)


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
    "unicode.txt": lambda frame, path: frame.to_csv(path, sep="\t", encoding="utf-16"),
    "totals.csv": lambda frame, path: pd.concat([frame, frame.sum().to_frame("Total").T]).to_csv(path),
    "all_quoted.csv": lambda frame, path: frame.to_csv(path, quoting=csv.QUOTE_ALL),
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
    cohort = read(study.save(), missing_values={"*": ["Lost"]})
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
    assert "7 subjects matched by id, of 10 in its header and 9 in" in caplog.text
    assert cohort.features.dropped == dict.fromkeys(study.betas.index[-3:], "not in the outcomes")
    assert cohort.outcome_records.dropped == dict.fromkeys(study.outcomes.index[:2], "not in the features")
    assert "90-S" not in caplog.text


def test_row_numbers_never_outvote_ids(study):
    study.survey[2:].reset_index().to_csv(study.folder / "survey.csv", index_label="no")
    study.outcomes[::-1].reset_index().to_csv(study.folder / "outcomes.csv", index_label="no")
    cohort = read(study, "survey.csv")
    assert inputs_of(cohort) == ["parent_height", "diet"]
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


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (['"1,234.5"', '"2,000"', "3"], [1234.5, 2000, 3]),
        (['"1.234,5"', '"2,125"', "3"], [1234.5, 2.125, 3]),
        (["\u22121.5", "(2.5)", "1e2"], [-1.5, -2.5, 100]),
        (["5.6%", "50 %", "0"], [0.056, 0.5, 0]),
        (["5\xa0100", "6 101.5", "1'200"], [5100, 6101.5, 1200]),
        (['"1,0"', "2.5", "3"], [1, 2.5, 3]),
        (["Yes", "no", "TRUE"], [1, 0, 1]),
    ],
)
def test_spellings_of_a_number(study, cells, expected):
    rows = "".join(f"{name},{cell}\n" for name, cell in zip(study.betas.index, cells, strict=False))
    (study.folder / "outcomes.csv").write_text(f"id,value\n{rows}")
    assert read(study).outcomes[:, 0].tolist() == pytest.approx(expected)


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
        ("betas", lambda frame: (frame * 20_000).round(), "raw intensities"),
        ("betas", lambda frame: 6 + frame * 9, "raw intensities"),
        ("betas", lambda frame: put(frame, -9), "-9 .row 'cg00000001', column '90-S003'. is no beta"),
        ("betas", lambda frame: put(frame, "failed"), "'failed' .row 'cg00000001', column '90-S003'"),
        ("outcomes", lambda frame: put(frame, "<5"), "'<5' .subject '90-S003', column 'weight'"),
        ("outcomes", lambda frame: frame.map(lambda _: "1,234"), "decimals or thousands"),
        ("outcomes", lambda frame: put(frame, "5.6%"), "'5.6%' beside"),
        ("outcomes", lambda frame: frame[:0], "header and no rows"),
    ],
)
def test_a_faulty_table_is_refused_with_an_example(study, part, change, message):
    setattr(study, part, change(getattr(study, part)))
    with pytest.raises(InputError, match=message):
        read(study.save())


def test_a_matrix_whose_rows_have_no_names_is_refused_for_that(study):
    study.betas = study.betas.rename(lambda _: "", axis=1)
    with pytest.raises(InputError, match="no row has a name in the column 'ID_REF'"):
        read(study.save(), kind="methylation")


def test_a_table_without_ids_is_refused(study):
    (study.folder / "bare.csv").write_text("90-S000,90-S001\n0.1,0.2\n0.3,0.4\n")
    with pytest.raises(InputError, match=r"bare.csv.*no column of subject ids"):
        read(study, "bare.csv")


def outcomes_with(study, sep=",", **columns):
    pd.DataFrame(columns, study.outcomes.index).to_csv(study.folder / "outcomes.csv", sep=sep)
    return study


@pytest.mark.parametrize("sep", [",", ";", "\t"])
def test_lists_of_choices_decide_no_other_columns_numbers(study, sep):
    density = ["1.125", "0.987", "1.042"] * 4
    cohort = read(outcomes_with(study, sep, density=density, sites=["1,2", "1,3", "2,4", "4"] * 3))
    assert cohort.outcomes.T.tolist() == [list(map(float, density))]
    assert cohort.outcome_records.unused == {"sites": "no numbers"}


@pytest.mark.parametrize(
    ("cells", "with_point", "with_comma"),
    [(["1,250", "2,500"], 1250, 1.25), (["5.100", "950"], 5.1, 5100), (["1,2", "2,4"], None, 1.2)],
)
def test_a_column_that_reads_two_ways_waits_for_the_decimal_mark(study, cells, with_point, with_comma):
    outcomes_with(study, ";", age=range(30, 42), value=cells * 6)
    with pytest.raises(InputError, match=r"'value'.*decimal: \{outcomes: ','\}"):
        read(study)
    for decimal, expected in ((".", with_point), ({"outcomes": ","}, with_comma)):
        cohort = read(study, decimal=decimal)
        assert dict(zip(cohort.outcome_names, cohort.outcomes[0], strict=True)).get("value") == expected


@pytest.mark.parametrize("code", [-9, -1, 99, 999, 9998])
def test_a_code_for_no_answer_is_refused_until_declared_or_confirmed(study, code):
    outcomes_with(study, bmi=[code, *range(20, 31)])
    with pytest.raises(InputError, match=rf"'bmi' has {code} .*missing_values"):
        read(study)
    assert len(read(study, missing_values={"bmi": [str(code)]}).subjects) == 11
    assert read(study, missing_values={"bmi": []}).outcomes[0, 0] == code


def test_ordinary_values_that_look_like_codes_are_values(study):
    columns = {"age": [99, 88, *range(60, 70)], "change": range(-9, 3), "mood": [-1, 0, 1] * 4}
    assert read(outcomes_with(study, **columns)).outcomes[0].tolist() == [99, -9, -1]


def test_a_code_of_one_column_spares_the_others(study, caplog):
    study.survey = pd.DataFrame(
        {"age": [99, *range(60, 71)], "drinks": [99] + [1, 2] * 5 + [3]}, study.survey.index
    )
    cohort = read(study.save(), "survey.csv", missing_values={"Drinks": ["99.0"]})
    assert "empties 1 cell(s) of 'drinks'" in caplog.text
    assert cohort.features.values[0].tolist() == ["99", ""]


@pytest.mark.parametrize("footer", [["Mean", "SD"], ["Mittelwert", "Streuung"], ["count", "25%", "max"]])
def test_summaries_below_both_tables_are_no_subjects(study, footer):
    for name in footer:
        study.survey.loc[name], study.outcomes.loc[name] = [170, "Rich"], [150, 5]
    cohort = read(study.save(), "survey.csv")
    assert cohort.subjects == list(study.betas.index)
    assert list(cohort.features.dropped) == footer


def test_ids_and_dates_are_told_by_their_values_and_said(study, caplog):
    random = np.random.default_rng(0)
    kept = {
        "odor_id_score": [5, 6, 7] * 4,
        "Has photo ID": ["yes", "no"] * 6,
        "ID vaccine dose": [0, 1, 2] * 4,
    }
    kept["steps"], kept["platelets"] = (
        random.permutation(5000)[:12],
        150_000 + random.permutation(300_000)[:12],
    )
    ids = {"MRN": random.permutation(10**6)[:12], "hospital": range(884100, 884544, 37), "row": range(1, 13)}
    ids |= {"Chart no.": range(400, 100, -25), "mother": study.survey.index[::-1], "seen": "2021-09-04"}
    study.survey = pd.DataFrame(kept | ids, study.survey.index)
    assert inputs_of(read(study.save(), "survey.csv")) == list(kept)
    study.survey.drop(columns="mother").to_csv(study.folder / "survey.csv")
    assert read(study, outcomes="survey.csv").outcome_names == list(kept)
    assert "column(s) (ids): 'MRN', 'hospital'" in caplog.text
    assert read(study, outcomes="survey.csv", outcome_columns=["MRN"]).outcome_names == ["MRN"]
    assert inputs_of(read(study, "survey.csv", feature_columns=["hospital"])) == ["hospital"]


def test_repeated_column_names_are_numbered(study):
    study.survey.columns = ["Other", "Other"]
    assert read(study.save(), "survey.csv").features.names == ["Other", "Other (2)"]


def test_two_ways_to_pair_the_subjects_wait_for_id_column(study):
    study.survey = study.survey.rename_axis("child").assign(twin=study.survey.index[::-1])
    with pytest.raises(InputError, match=r"one way by column 'child'.*another by column 'twin'.*id_column"):
        read(study.save(), "survey.csv")
    cohort = read(study, "survey.csv", id_column={"features": "child"})
    assert cohort.features.values[:, 1].tolist() == list(study.survey.diet)


def test_each_file_has_its_own_sheet_and_header(study):
    with pd.ExcelWriter(study.folder / "both.xlsx") as book:
        study.survey.to_excel(book, sheet_name="asked")
        pd.DataFrame(columns=["Who", "Baseline", "Fasting"]).to_excel(
            book, sheet_name="measured", index=False
        )
        study.outcomes.to_excel(book, sheet_name="measured", startrow=1)
    sheet = {"features": "asked", "outcomes": "measured"}
    with pytest.raises(InputError, match=r"sheet: \{outcomes: "):
        read(study, "both.xlsx", "both.xlsx")
    with pytest.raises(InputError, match=r"header: \{outcomes: "):
        read(study, "both.xlsx", "both.xlsx", sheet=sheet)
    cohort = read(study, "both.xlsx", "both.xlsx", sheet=sheet, header={"outcomes": 2})
    assert (inputs_of(cohort), cohort.outcome_names) == (list(study.survey), list(study.outcomes))


def test_a_failed_array_and_a_blank_survey_are_left_out(study):
    study.betas.iloc[3, 5:] = study.survey.iloc[3] = np.nan
    for features in ("methylation.csv", "survey.csv"):
        cohort = read(study.save(), features)
        assert (len(cohort.subjects), list(cohort.features.dropped)) == (11, ["90-S003"])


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
