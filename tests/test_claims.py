"""The ledger's rules: each verdict can go either way."""

import numpy as np
import pandas as pd
import pytest

from aegislib.study.claims import KINDS, MIXED, both_ways, holds, lead, level, with_kinds

NOISE = np.linspace(-1, 1, 21)


def test_verdict_rules():
    ahead, noise = np.linspace(3, 5, 20), np.linspace(-1, 1, 20)
    cases = [
        (6, {"a": ahead}),
        (9, {"a": ahead}),
        (6, {"a": ahead, "b": noise}),
        (6, {"a": -ahead}),
        (None, {"a": ahead[:3]}),
    ]
    assert [lead("", "", *case).verdict for case in cases] == [
        "reproduced",
        "partly",
        "partly",
        *["not reproduced"] * 2,
    ]
    assert [level("", "", 80, {"a": value}).verdict for value in (99, 78, 77.9)] == [
        *["reproduced"] * 2,
        "not reproduced",
    ]
    times = [level("", "", 100, {"a": ms}, lower_is_better=True, ratio=True).verdict for ms in (1, 120, 121)]
    assert times == [*["reproduced"] * 2, "not reproduced"]


@pytest.mark.parametrize(
    ("ours", "untuned", "verdict"),
    [(93, 80, "reproduced"), (96, 93, "reached without the method"), (90, 96, "not reproduced")],
)
def test_a_level_that_doing_nothing_reaches_is_not_the_methods(ours, untuned, verdict):
    assert level("B2b", "", 94.3, {"a": ours + NOISE}, untuned={"a": untuned + NOISE}).verdict == verdict


def test_only_a_papers_own_claims_keep_their_verdicts():
    twins = both_ways(lambda measure: [lead("B6c", "", None, {"a": NOISE + 5 * measure.startswith("attacked")})])
    others = [lead(ids.split()[0], "", None, {"a": NOISE}) for ids in KINDS.values()]
    table = with_kinds(pd.DataFrame([*twins, *others]).set_index("id"))
    assert dict(zip(table["kind"], table["verdict"], strict=True)) == {
        "claim": "not reproduced",
        "attacked": "reproduced",
        "admitted": "the paper says so itself",
        "ours": "no",
        "context": "not counted",
    }
    assert (table["control"] != "").tolist() == [True, True, False, False, False]


@pytest.mark.parametrize(
    ("paper", "differences", "control"),
    [
        (6, 4 + NOISE, "random signs: not reproduced"),
        (6, NOISE, "the claimed lead, planted: reproduced"),
        (None, NOISE - 3, "a planted lead of one standard deviation: reproduced"),
        (6, NOISE[:5], "the claimed lead, planted: not reproduced"),  # five pairs cannot give a p under 1/16
        (6, 100 * NOISE, "the claimed lead, planted: not reproduced"),
    ],
)
def test_a_leads_control_tells_whether_the_test_could_have_seen_it(paper, differences, control):
    assert lead("", "", paper, {"a": differences}).control == control


def test_a_control_is_put_to_the_same_rule():
    for value, verdict in ((78, "reproduced"), (77.9, "not reproduced")):
        assert level("", "", 80, {"a": 50}, control=("other", value)).control == f"other: {verdict}"
    assert level("", "", 80, {"a": 90}, untuned={"a": 85}, control=("other", 0)).control == "no tuning: reproduced"
    assert holds("", "", "", "", "", [True], ("other", [True, False])).control == "other: partly"
    assert [holds("", "", "", "", "", checks).control for checks in ([True, False], [True])] == [MIXED, ""]
