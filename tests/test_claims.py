"""The ledger's rules: each verdict can go either way."""

import numpy as np
import pandas as pd
import pytest

from aegislib.study.claims import KINDS, both_ways, lead, level, with_kinds

NOISE = np.linspace(-1, 1, 21)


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
