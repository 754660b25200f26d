import logging
import re
from itertools import count
from types import SimpleNamespace

import pytest
from pytorch_lightning import Trainer

from pstl_lightning import Greedy, ParameterSearch, messages
from pstl_lightning.callbacks.time_left import TimeLeft
from tests.toys import QUIET, Classifier, loader


@pytest.fixture
def lines(monkeypatch, caplog):
    """Return the progress lines so far, on a clock that gains ten seconds at every look."""
    monkeypatch.setattr(messages, "time", SimpleNamespace(monotonic=count(0, 10).__next__))
    caplog.set_level(logging.INFO)
    return lambda what: [line for line in caplog.messages if line.startswith(what)]


def test_a_log_gets_occasional_lines_with_the_time_left(lines):
    assert list(messages.tracked("abcdef", "Letters")) == list("abcdef")
    assert lines("Letters") == [f"Letters: {n} of 6, about {60 - 10 * n} s left" for n in (2, 4)]


def test_a_terminal_gets_a_bar(monkeypatch, capsys):
    monkeypatch.setattr(messages, "_BAR_AFTER", 0)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    assert list(messages.tracked("abc", "Letters")) == list("abc")
    assert re.search(r"Letters: .*0/3 \[00:00<", capsys.readouterr().err)


@pytest.mark.parametrize("searches", [False, True])
def test_a_fit_counts_its_batches_and_a_search_its_generations(lines, searches):
    callbacks = [TimeLeft("Fit"), *[ParameterSearch(Greedy())] * searches]
    Trainer(max_epochs=5, callbacks=callbacks, **QUIET).fit(Classifier(), train := loader())
    assert len(train) > 1 and f": 2 of {5 if searches else 5 * len(train)}, " in lines("Fit")[0]
