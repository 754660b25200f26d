import numpy as np
import pandas as pd
import pytest

from pstl_lightning.datamodules.health.cohort import Reading, read_new_subjects
from pstl_lightning.errors import InputError
from tests.health_samples import Study, betas_of, inputs_of, read

AGES = [34, 71, 52, 28, 45, 66, 39, 58, 23, 61, 49, 77]
ACCESSIONS = [f"GSM{100 + at}" for at in range(12)]
CHIPS = [(200000000001 + at // 8, f"R0{at % 8 + 1}C01") for at in range(12)]


@pytest.fixture
def study(tmp_path):
    return Study.simulate(tmp_path, subjects=12)


def series_matrix(study, *characteristics, betas=True):
    lines = [
        ["!Sample_title", *study.betas.index],
        ["!Sample_geo_accession", *ACCESSIONS],
        ["!Sample_extract_protocol_ch1", *['step one\rstep two, in a 5" dish'] * 12],
        *(["!Sample_characteristics_ch1", *cells] for cells in characteristics),
    ]
    text = "".join("\t".join([key, *(f'"{cell}"' for cell in cells)]) + "\n" for key, *cells in lines)
    table = study.betas.set_axis(ACCESSIONS).T[: None if betas else 0].to_csv(sep="\t", index_label="ID_REF")
    text += f"!series_matrix_table_begin\n{table}!series_matrix_table_end\n"
    (study.folder / "geo.txt").write_bytes(f'!Series_title\t"Made up"\n\n{text}'.encode())
    return "geo.txt"


def test_a_repeated_characteristic_gives_two_columns_even_where_the_first_is_blank(study):
    first = ["", *(f"score: {age}" for age in AGES[1:])]
    name = series_matrix(study, first, [f"score: {at % 3}" for at in range(12)])
    cohort = read(study, name, name)
    assert cohort.outcome_names == ["score", "score (2)"]
    np.testing.assert_array_equal(cohort.outcomes.T, [[np.nan, *AGES[1:]], [0, 1, 2] * 4])


def test_untidy_characteristics_give_every_sample_its_value(study):
    forms = ["age: {}", "age:{}", "Age : {} years", "age={}", "sex: F; age: {}y", "AGE:  {}"] * 2
    cells = [form.format(age) for form, age in zip(forms, AGES, strict=True)]
    lines = [
        [cell if at % 2 == line else "tissue: blood" for at, cell in enumerate(cells)] for line in (0, 1)
    ]
    name = series_matrix(study, *lines)
    assert read(study, name, name).outcomes.T.tolist() == [AGES]


def test_ages_in_two_units_are_not_mixed(study):
    name = series_matrix(study, [f"age: {age} {'months' if age < 30 else 'years'}" for age in AGES])
    with pytest.raises(InputError, match="no column of numbers"):
        read(study, name, name)


def test_geos_titles_join_a_supplement_and_a_table_of_ones_own(study):
    name = series_matrix(study, [f"age: {age}" for age in AGES], betas=False)
    cohort = read(study, outcomes=name)
    assert (cohort.subjects, cohort.outcomes.T.tolist()) == (list(study.betas.index), [AGES])
    with pytest.raises(InputError, match="supplement"):
        read(study, name, name)
    np.testing.assert_allclose(betas_of(read(study, series_matrix(study))), study.betas, atol=1e-6)


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("suffixes", [("_TC21", "_BC12"), ("", "")])
def test_replicate_probes_are_averaged_under_the_cpgs_name(study, transpose, suffixes):
    second = (1 - study.betas.iloc[:, :1]).add_suffix(suffixes[1])
    second.iloc[0] = np.nan
    both = pd.concat([study.betas.add_suffix(suffixes[0]), second], axis=1)
    (both.T if transpose else both).to_csv(study.folder / "epic.csv")
    study.betas.iloc[1:, 0] = 0.5
    pd.testing.assert_frame_equal(
        betas_of(read(study, "epic.csv")), study.betas, check_dtype=False, check_names=False
    )


def test_a_genomestudio_report_gives_its_betas_without_the_failed_probes(study):
    columns = {}
    for name, betas in study.betas.iterrows():
        columns |= {f"{name}.Intensity": 5000, f"{name}.AVG_Beta": betas, f"{name}.Signal_A": 5000 * betas}
        columns[f"{name}.Detection Pval"] = np.where(np.arange(30) == 4, 0.2 * name.endswith("3"), 0)
    table = pd.DataFrame(columns).to_csv(sep="\t", index_label="TargetID")
    top = "[Header]\nGSGX Version\t1.9.0\nNormalization\tnone\n[Sample Methylation Profile]\n"
    (study.folder / "report.txt").write_text(top + table)
    study.betas.iloc[3, 4] = np.nan
    np.testing.assert_allclose(betas_of(read(study, "report.txt")), study.betas, atol=1e-6)


def sample_sheet(study, slide=str):
    rows = "".join(
        f"{name},A{at + 1},{1 + at // 8},,{slide(chip)},{place},{age}\n"
        for at, (name, (chip, place), age) in enumerate(zip(study.betas.index, CHIPS, AGES, strict=True))
    )
    header = "Sample_Name,Sample_Well,Sample_Plate,Pool_ID,Sentrix_ID,Sentrix_Position,age\n"
    (study.folder / "sheet.csv").write_text(
        f"[Header],,,,,,\nDate,1-Jan-20,,,,,\n[Data],,,,,,\n{header}{rows}"
    )
    study.betas.set_axis([f"X{chip}_{place}" for chip, place in CHIPS]).T.to_csv(study.folder / "minfi.csv")
    return "minfi.csv", "sheet.csv"


def test_a_sample_sheet_joins_by_chip_and_knows_its_samples_by_name_too(study):
    cohort = read(study, *sample_sheet(study))
    assert (cohort.outcome_names, cohort.outcomes.T.tolist()) == (["age"], [AGES])
    np.testing.assert_allclose(betas_of(cohort), study.betas, atol=1e-6)
    assert cohort.places(list(study.betas.index[[5, 2]])) == [5, 2]


def test_sentrix_ids_that_excel_rounded_are_named_as_the_cause(study):
    with pytest.raises(InputError, match="Sentrix ids are not whole"):
        read(study, *sample_sheet(study, "{:.2E}".format))


@pytest.mark.parametrize("with_codes", [True, False])
def test_a_qualtrics_export_gives_its_respondents_and_questions(study, with_codes):
    names = ["StartDate", "Duration (in seconds)", "ResponseId", "ExternalReference", "Q1"]
    rows = [["Start Date", "Duration (in seconds)", "Response ID", "External Data Reference", "How often?"]]
    rows += [[f'{{"ImportId":"{name}"}}' for name in names]] * with_codes
    for at, name in enumerate(study.betas.index):
        rows.append([f"2020-01-01 10:{at:02}:00", 100 + at * at, f"R_{at}x", name, at % 5])
    pd.DataFrame(rows, columns=names).to_csv(study.folder / "export.csv", index=False)
    assert inputs_of(read(study, "export.csv")) == ["Q1"]
    assert read_new_subjects(study.folder / "export.csv", Reading(), ["Q1"]).ids == list(study.betas.index)


@pytest.mark.parametrize("controls_first", [False, True])
@pytest.mark.parametrize("probes", [5, 300])
def test_a_genomestudio_reports_control_probes_are_passed_over(study, probes, controls_first):
    betas = study.betas.T.add_suffix(".AVG_Beta").to_csv(sep="\t", index_label="TargetID")
    signals = pd.DataFrame(120, ["NEGATIVE"] * probes, [f"{name}.Signal_Red" for name in study.betas.index])
    sections = [
        f"[Sample Methylation Profile]\n{betas}",
        "[Control Probe Profile]\n" + signals.assign(ProbeID=7).to_csv(sep="\t", index_label="TargetID"),
    ]
    text = "".join(reversed(sections) if controls_first else sections)
    (study.folder / "report.txt").write_text(f"[Header]\nGSGX Version\t1.9.0\n{text}")
    np.testing.assert_allclose(betas_of(read(study, "report.txt")), study.betas, atol=1e-6)


@pytest.mark.parametrize("level", [0, 8])
def test_a_series_of_gene_expression_is_refused(study, level):
    values = np.random.default_rng(0).normal(level, 1, study.betas.shape).round(3)
    study.betas = pd.DataFrame(values, study.betas.index, [f"{1000 + at}_at" for at in range(30)])
    with pytest.raises(InputError, match=r"geo\.txt.*gene expression.*'1000_at'"):
        read(study, series_matrix(study))


def test_a_series_of_betas_needs_no_cpg_names_unless_its_samples_are_rna(study):
    study.betas.columns = [f"GENE{at}_E63_R" for at in range(30)]
    path = study.folder / series_matrix(study)
    np.testing.assert_allclose(betas_of(read(study, path.name)), study.betas, atol=1e-6)
    path.write_text(path.read_text().replace("!Sample_title", '!Sample_type\t"RNA"\n!Sample_title'))
    with pytest.raises(InputError, match="gene expression"):
        read(study, path.name)


STARTS = np.tile(1 + 1000 * np.arange(15), 2)
CHROMOSOMES = np.repeat(["1", "X"], 15)


@pytest.mark.parametrize(
    "places",
    [
        {"chr": np.char.add("chr", CHROMOSOMES), "start": STARTS, "end": STARTS + 999},
        {"Chromosome": CHROMOSOMES, "Position": STARTS * 1.0},
        {"seqnames": np.char.add("chr", CHROMOSOMES), "start": STARTS, "width": 1, "strand": "+"},
        {"V1": np.char.add("chr", CHROMOSOMES), "V2": STARTS},
    ],
    ids=lambda places: " ".join(places),
)
def test_sites_named_by_chromosome_and_position_stay_apart(study, places):
    table = pd.concat([pd.DataFrame(places), study.betas.T.reset_index(drop=True)], axis=1)
    table.to_csv(study.folder / "sites.tsv", sep="\t", index=False)
    found = betas_of(read(study, "sites.tsv"))
    assert list(found) == [f"chr{name}:{start}" for name, start in zip(CHROMOSOMES, STARTS, strict=True)]
    np.testing.assert_allclose(found, study.betas, atol=1e-6)


def test_only_the_probes_of_one_cpg_are_averaged(study):
    study.betas.columns = ["scaffold_a", "scaffold_b"] * 15
    with pytest.raises(InputError, match="15 sites called 'scaffold_a'"):
        read(study.save(), kind="methylation")
