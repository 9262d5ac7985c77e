"""The verdict, and what the commands do with it."""

import json

import numpy as np
import pytest

import aegislib
from aegislib.cli import main
from aegislib.policy.report import save_with_report
from aegislib.policy.verdict import verdict


def figures(clean=0.95, worst=0.9, rate=0.005, spread=0.02, **changes):
    return {
        "clean_recall": clean,
        "worst_case_recall": worst,
        "false_positive_rate": rate,
        "intervals": {
            "clean_recall": [clean - spread, clean + spread],
            "worst_case_recall": [worst - spread, worst + spread],
            "false_positive_rate": [rate / 1.5, rate * 1.5],
        },
        "edited_benign_alert_rate": 0.1,
        "attack_rows": 1000,
        "benign_rows": 1000,
        "families": [],
        "protocols": [],
    } | changes


def protocol(name, rate):
    return {"protocol": name, "rows": 100, "false_positive_rate": rate, "interval": [rate / 2, rate * 2]}


def family(name, recall, rows=50):
    return {"family": name, "rows": rows, "clean_recall": recall, "worst_case_recall": recall}


@pytest.mark.parametrize(
    ("metrics", "result", "reason"),
    [
        (figures(), "pass", "The cap holds"),
        (figures(families=[family("a", 0.9), family("tiny", 0, 3)]), "pass", "The cap holds"),
        (figures(rate=0.03), "fail", "breaks the cap"),
        (figures(rate=0.012), "weak", "within sampling error"),
        (figures(protocols=[protocol("TCP", 0.001), protocol("ICMP", 0.2)]), "weak", "20.0% of benign ICMP"),
        (figures(worst=0.3), "fail", "takes most of its recall"),
        (figures(0.02, 0.02), "fail", "chance"),
        (figures(0.3, 0.3), "weak", "only 30.0%"),
        (figures(families=[family("a", 0.9), family("b", 0.1)]), "weak", "most flows of 'b'"),
        (figures(untrained_families=["new"]), "weak", "'new', which it never saw"),
        (figures(unseen_families=[family("a", 0.1), family("b", 0.2), family("c", 1)]), "weak", "2 of 3 families"),
        (figures(0.8, 0.8, max_clean_drop=0.03, before={"plain": figures()}), "weak", "from 95.0% to 80.0%"),
        (figures(attack_rows=30), "weak", "30 attack test flows are too few"),
        (figures(spread=0.2), "weak", "too alike"),
        (figures(benign_rows=200), "weak", "too few benign test flows (200)"),
        (figures(edited_benign_alert_rate=0.7), "weak", "noisy"),
        (figures(0, 0, attack_rows=1, validation={"clean_recall": 0.7, "attack_rows": 90}), "weak", "too few attack"),
        (figures(attack_rows=0, validation={"clean_recall": 0.01, "attack_rows": 90}), "fail", "validation attacks"),
    ],
)
def test_each_reason_alone(metrics, result, reason):
    found = verdict(metrics, 0.01)
    assert found["result"] == result and len(found["reasons"]) == 1 and reason in found["reasons"][0]


def test_a_detector_no_better_than_chance_exits_1_and_spares_an_earlier_one(policy, as_written, tmp_path, capsys):
    labels = np.random.default_rng(0).choice(["BENIGN", "Mystery"], 1500)
    as_written[:1500].assign(Label=labels).to_csv(path := tmp_path / "shuffled.csv", index=False)
    save_with_report(policy, folder := tmp_path / "policy")
    before = {each.name: each.read_bytes() for each in folder.iterdir()}
    as_written[1500:].query("Label == 'BENIGN'").to_csv(tmp_path / "quiet.csv", index=False)
    for more in ([], ["--hold-out", str(tmp_path / "quiet.csv")]):
        assert main(["tune", str(path), "--out", str(folder), "--queries", "8", *more]) == 1
    printed = capsys.readouterr()
    assert printed.out.startswith("Verdict: FAIL") and "is kept" in printed.err
    assert {each.name: each.read_bytes() for each in folder.iterdir()} == before

    assert main(["tune", str(path), "--out", str(tmp_path / "new"), "--queries", "8"]) == 1
    assert json.loads((tmp_path / "new/metrics.json").read_text())["verdict"]["no_better_than_chance"]
    with pytest.raises(RuntimeError, match="no better than chance"):
        aegislib.load_policy(tmp_path / "new").save(folder)
