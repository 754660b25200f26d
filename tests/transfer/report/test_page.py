import json
import re
from collections import Counter
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from scipy import stats

from pstl_lightning.cli import main
from pstl_lightning.transfer.comparison import Comparison
from pstl_lightning.transfer.report.charts import curve_charts, difference_chart
from tests.transfer.plain import NASTY

FINETUNE = [0.70, 0.80, 0.90]


def compare(search, finetune=FINETUNE, mode="max", ridge=()):
    rows = ("finetune", None, finetune), ("search", "Greedy", search), ("ridge", None, ridge)
    runs = [
        {
            "method": method,
            "strategy": strategy,
            "seed": seed,
            "test": score,
            "test_full": score,
            "seconds": 1.0,
        }
        for method, strategy, scores in rows
        for seed, score in enumerate(scores)
    ]
    return Comparison("score", mode, runs)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_interval_is_that_of_a_paired_t_test():
    search = [0.72, 0.83, 0.92]
    difference = compare(search).lines[1].difference

    expected = stats.ttest_rel(search, FINETUNE).confidence_interval()
    ends = difference.mean - difference.margin, difference.mean + difference.margin
    assert ends == pytest.approx((expected.low, expected.high))


@pytest.mark.parametrize(
    ("search", "finetune", "mode", "verdict"),
    [
        ([0.72, 0.83, 0.92], FINETUNE, "max", "better"),
        ([0.72, 0.83, 0.92], FINETUNE, "min", "worse"),
        ([0.80, 0.79, 0.95], FINETUNE, "max", "within noise"),
        (FINETUNE, FINETUNE, "max", "within noise"),
        ([0.99], [0.10], "max", "one seed cannot tell"),
        ([0.99, None, 0.99], FINETUNE, "max", "no score"),
    ],
)
def test_the_verdict_says_no_more_than_the_seeds_do(search, finetune, mode, verdict):
    comparison = compare(search, finetune, mode)

    assert comparison.lines[1].verdict == verdict and verdict in comparison.as_text()


def test_the_report_is_one_file_that_opens_with_the_answer(compared):
    page = Page((compared.folder / "all/report.html").read_text())
    results = compared.results("all")
    comparison = Comparison(results["metric"], results["mode"], results["runs"])

    opening = page.text[: page.text.index("All methods")]
    assert "search (Subspace)" in opening and "paired over 2 seeds" in opening
    assert all(cell in page.text for cells in comparison.table() for cell in cells)
    assert "episodes" in comparison.table()[0]
    kinds = Counter(link.partition(";")[0] for link in page.links)
    assert kinds.keys() == {"data:image/png", "data:image/svg+xml"} and kinds["data:image/png"] == 18
    assert "meter" in page.tags


def texts(svg):
    return {text.text: float(text.get("x")) for text in ElementTree.fromstring(svg).findall(".//{*}text")}


def test_only_values_that_were_logged_twice_get_a_curve_over_their_range():
    points = [
        {"step": 1, "loss": 400.0, "once": 1.0, "mutation": "a"},
        {"step": 2, "loss": 0.0, "mutation": "b"},
    ]
    charts = curve_charts([points, []])

    assert list(charts) == ["loss"] and {"1", "2", "0", "400"} <= texts(charts["loss"]).keys()


@pytest.mark.parametrize("mode", ["max", "min"])
def test_better_lies_to_the_right(mode):
    ticks = texts(difference_chart(compare([10.7, 10.8, 10.9], mode=mode)))

    assert "search (Greedy)" in ticks and (ticks["10"] > ticks["0"]) == (mode == "max")


def test_users_text_stays_text(compared):
    page = Page((compared.folder / "all/report.html").read_text())

    assert NASTY in page.text and "script" not in page.tags


@pytest.mark.parametrize(("mode", "ridge"), [("max", [0.8, 0.9, 1.0]), ("min", [0.6, 0.7, 0.8])])
def test_a_search_is_also_judged_against_the_best_baseline(mode, ridge):
    ahead = (
        np.add(FINETUNE, [0.02, 0.03, 0.02]) if mode == "max" else np.subtract(FINETUNE, [0.02, 0.03, 0.02])
    )
    comparison = compare(ahead.tolist(), mode=mode, ridge=ridge)

    assert comparison.lines[1].verdict == "better"
    assert re.search(r"against the best baseline, ridge: .*, worse", comparison.as_text())


def test_a_fit_leads_with_its_score_and_its_samples(tmp_path):
    options = ["--method=scratch", "--trainer.max_epochs=1", "--model.learning_rate=0.001"]
    main(["fit", *options, "--data.train_size=97", f"--output={tmp_path}"])
    [run] = json.loads((tmp_path / "results.json").read_text())["runs"]
    text = Page((tmp_path / "report.html").read_text()).text

    assert run["samples"] == {"test": 40, "test_full": 1700}
    assert f"scratch: accuracy {run['test_full']:.4f}" in text and "1,700 held-out samples" in text
    assert "Did the search" not in text and "test_full" not in text
