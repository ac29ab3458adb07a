"""Small files that are easy to misread. `score_cases/cases.jsonl` has each one's right mean."""

import json
import re
import shlex
from pathlib import Path

import pytest

FOLDER = Path(__file__).with_name("score_cases")
CASES = list(map(json.loads, (FOLDER / "cases.jsonl").read_text().splitlines()))


@pytest.mark.parametrize("case", CASES, ids=lambda case: " ".join(case["args"]))
def test_right_mean_or_flags_that_give_it(crossent, monkeypatch, case):
    monkeypatch.chdir(FOLDER)
    outcome = crossent("score", *case["args"], "--json")
    if case["nats"] is None:
        assert ". Pass --" in outcome.message()
        return
    if outcome.status and case["may_ask"]:
        first_offer = re.search(r"\. Pass (.*?)( if | for | to |$)", outcome.message())[1]
        outcome = crossent("score", *case["args"], *shlex.split(first_offer), "--json")
    assert outcome.json()["cross_entropy"] == pytest.approx(case["nats"], abs=1e-6)
