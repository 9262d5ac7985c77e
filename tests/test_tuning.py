import itertools
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from packet_attacker import as_lists, as_table, attacked
from sklearn.ensemble import RandomForestClassifier
from torch import nn

import aegislib
from aegislib import InputError
from aegislib.flows.metering import meter_packets
from aegislib.flows.schema import repaired_rows
from aegislib.flows.simulator import simulate_packets
from aegislib.images.classifier import initialised
from aegislib.policy import unseen
from aegislib.policy.effort import Effort
from aegislib.policy.outcomes import outcomes, proved
from aegislib.policy.shares import AttackScores, BenignScores, tuned_shares
from aegislib.policy.task import prepare
from aegislib.policy.weighting import FlowBank, tune_weights
from aegislib.study.ensembles import kept_back, retrained
from aegislib.threats.attack import worst_moves


@pytest.fixture(scope="module")
def task(flows):
    return prepare(flows)


def test_families_are_cut_in_time_within_each_file_and_order_does_not_matter(flows):
    files = flows.assign(source=np.where(flows.index < 1500, "first", "second"))
    task, again = prepare(files), prepare(files.sample(frac=1, random_state=0))
    assert all(torch.equal(getattr(task, part).rows, getattr(again, part).rows) for part in ("train", "test"))
    last, first = (part.about.groupby(["family", "source"])["timestamp"] for part in (task.train, task.test))
    assert (last.max() < first.min()).all() and first.ngroups == 14
    assert len(task.train) + len(task.validation) + len(task.test) == len(flows)


def test_logs_rotated_into_many_small_files_can_be_tuned_on(flows):
    rotated = flows.assign(source=(flows.index // 4).astype("str"))
    metrics = aegislib.tune(rotated, queries=1, thorough=False).metrics
    assert metrics["rows"]["test"] == len(prepare(flows).test) and metrics["clean_recall"] > 0.8


def test_the_fewest_attacks_allowed_can_be_tuned_on(flows):
    few = pd.concat(
        [flows.query("label == 'BENIGN'"), flows.query("label == 'Flood'")[:20], flows.query("label == 'Scan'")[:1]]
    )
    for seed in range(3):
        reasons = aegislib.tune(few, queries=1, seed=seed).metrics["verdict"]["reasons"]
        assert any("too few attack test flows" in reason for reason in reasons)


def test_a_sample_keeps_small_families_and_heavy_rows_and_is_unbiased(task):
    rows = task.train.distinct()[0]
    factor, sizes = rows.sample(700, 0, 0), rows.attacks.about["family"].astype("str").value_counts()
    assert 690 <= (factor > 0).sum() <= 700 and (factor[rows.about["family"] == sizes.idxmin()] == 1).all()
    weight = np.where(np.arange(len(rows)) % 50 == 0, 300, 1.0)
    rows = replace(rows, about=rows.about.assign(weight=weight))
    factors = np.stack([rows.sample(200, 200, seed) for seed in range(60)])
    assert (factors[:, weight > 1] > 0).all()
    assert factors @ weight == pytest.approx(weight.sum())
    assert (factors[:, weight == 1].sum(1)).mean() == pytest.approx((weight == 1).sum(), rel=0.05)


def evasions_of_proofs(policy, threat, **budget):
    """New simulated attacks: how many are proved, and how many times an edit of their packets gets past `score`."""
    identifiers, packets = simulate_packets(2500, 7)
    flows = identifiers.join(meter_packets(packets)).assign(meter="cicflowmeter-corrected")
    safe = proved(policy.detector, threat, repaired_rows(flows, threat.schema)[0]).numpy()
    chosen, lists, draws = np.flatnonzero(safe).repeat(12), as_lists(packets), np.random.default_rng(0)
    edited = meter_packets(as_table([attacked(lists[k], flows["protocol"].iat[k], draws, **budget) for k in chosen]))
    edited = edited.assign(protocol=flows["protocol"].to_numpy()[chosen], meter="cicflowmeter-corrected")
    return safe.sum(), (policy.score(edited)["alert"] == 0).sum()


@pytest.mark.parametrize(("name", "reshape"), [("add", 1), ("reshape", 1.25)])
def test_no_edit_of_the_packets_beats_a_proof(policy, name, reshape):
    """The edits are the test's own, and are judged by `score`. Proofs for a smaller budget do get beaten."""
    threat = policy.threat.attackers()[name]
    count, evasions = evasions_of_proofs(policy, threat, reshape=reshape)
    assert count > 50 and evasions == 0
    assert evasions_of_proofs(policy, threat.scaled(0.5), reshape=reshape)[1] > 0


def test_the_search_beats_no_proof_wherever_the_threshold_is(policy, task):
    """Each row is tried with the threshold at the very score that the search found for it."""
    rows = task.test.rows[:150]
    lowest, _ = worst_moves(policy.detector.score, task.threat, rows, queries=400, seed=1)

    def proofs(slack):
        pairs = zip(rows.split(1), lowest.tolist(), strict=True)
        return sum(proved(policy.detector.at(score - slack), task.threat, row).item() for row, score in pairs)

    assert proofs(0) == 0 and proofs(1.5) > 75


def test_hardening_gets_recall_back_within_its_allowance(policy):
    after, plain = policy.metrics, policy.metrics["before"]["plain"]
    assert plain["worst_case_recall"] < plain["clean_recall"] - 0.2
    assert after["certified_recall"] > plain["worst_case_recall"] + 0.05
    assert after["clean_recall"] > plain["clean_recall"] - 0.05 and after["false_positive_rate"] <= 0.02
    unseen = {row["family"]: row["clean_recall"] for row in after["unseen_families"]}
    assert len(unseen) == 6 and np.mean(list(unseen.values())) < after["clean_recall"] - 0.1


def test_the_shares_trade_clean_recall_for_proofs_only_as_far_as_allowed():
    """Each head's recall equals its share: the first's on clean flows, and the second's under the attacker."""
    spread, none = torch.linspace(0.99, 1, 1000).double(), torch.zeros(1000).double()
    log_odds = torch.stack([torch.stack([spread, none]), torch.stack([none, spread])])
    benign = BenignScores(np.random.default_rng(0).random((2, 300_000)), np.arange(300_000), 0.01)
    for drop in (0, 0.1, 0.4):
        shares = tuned_shares(benign, [AttackScores(log_odds, torch.ones(1000).double())] * 2, drop, 0)
        assert shares[1] == pytest.approx(drop, abs=0.03)


def test_scores_keep_their_order_far_from_the_threshold(policy, flows):
    scores = policy.score(flows)["score"]
    for end in (scores.nsmallest(300), scores.nlargest(300)):
        assert end.nunique() > 100


def test_test_rows_never_reach_the_detector(flows, task, policy):
    spoilt = flows.copy()
    spoilt.loc[task.test.about["row"] - 1, ["bwd_bytes", "duration"]] += 123_456_789
    other = aegislib.tune(spoilt, queries=16, thorough=False)
    assert other.threat == policy.threat and other.score(flows).equals(policy.score(flows))


def test_held_out_files_are_tested_whole_and_never_trained_on(as_written, tmp_path):
    monday, tuesday = as_written[:2000].query("Label != 'Beacon'"), as_written[2000:]
    monday.to_csv(tmp_path / "monday.csv", index=False)
    tuesday.to_csv(tmp_path / "tuesday.csv", index=False)
    held = aegislib.tune(tmp_path, hold_out=tmp_path / "tuesday.csv", queries=16, thorough=False)
    assert held.metrics["rows"]["test"] == len(tuesday) and held.metrics["rows"]["read"] == len(monday) + len(tuesday)
    assert held.metrics["clean_recall"] == pytest.approx(held.score(tuesday.query("Label != 'BENIGN'"))["alert"].mean())
    assert any("'Beacon', which it never saw" in reason for reason in held.metrics["verdict"]["reasons"])
    other = aegislib.tune(monday, hold_out=tuesday.query("Label == 'BENIGN'"), queries=16, thorough=False)
    assert other.score(tuesday).equals(held.score(tuesday)) and other.metrics["clean_recall"] is None
    with pytest.raises(InputError, match="every flow is held out"):
        aegislib.tune(tmp_path, hold_out=tmp_path)


@pytest.mark.parametrize("dropped", [[], ["timestamp", "src_port"]])
def test_a_held_out_flow_leaves_the_training_flows_however_it_was_given(flows, tmp_path, dropped):
    flows = flows.drop(columns=["source", *dropped])
    for folder, table in (("all", flows), ("late", flows[2000:])):
        (tmp_path / folder).mkdir()
        table.to_csv(tmp_path / folder / "conn.csv", index=False)
    apart = prepare(flows[:2000], hold_out=flows[2000:])
    for given, held in itertools.product((flows, tmp_path / "all"), (flows[2000:], tmp_path / "late")):
        task = prepare(given, hold_out=held)
        assert torch.equal(task.train.rows, apart.train.rows) and len(task.test) == 1000
    assert len(apart.train) + len(apart.validation) == 2000  # mere repeats stay
    assert set(task.test.about["source"]) == {"conn.csv (held out)"}
    assert set(aegislib.read_flows(tmp_path / "all", tmp_path / "late")["source"]) == {"all/conn.csv", "late/conn.csv"}


def test_evaluate_gives_what_score_does_on_a_file_with_repeats(policy, flows, tmp_path):
    later = aegislib.simulate_flows(1500, seed=3)
    missed = later[policy.score(later)["alert"] != (later["label"] != "BENIGN")]
    later = pd.concat([later, *[missed] * 9], ignore_index=True)
    later.to_csv(tmp_path / "later.csv", index=False)
    figures, alert = (
        aegislib.evaluate(policy, tmp_path / "later.csv", queries=16),
        policy.score(tmp_path / "later.csv")["alert"],
    )
    attack, first = later["label"] != "BENIGN", ~later.duplicated([*policy.threat.schema.columns, "label"])
    by_family = alert[attack].groupby(later["label"]).mean().to_dict()
    seconds = np.ptp(later["timestamp"][~attack]).total_seconds()
    assert [figures["clean_recall"], figures["false_positive_rate"]] == pytest.approx(
        [alert[attack].mean(), alert[~attack].mean()]
    )
    assert {row["family"]: row["clean_recall"] for row in figures["families"]} == pytest.approx(by_family)
    assert figures["distinct"]["clean_recall"] == pytest.approx(alert[attack & first].mean())
    assert figures["hosts"]["clean_recall"] == pytest.approx(alert[attack].groupby(later["src_ip"]).mean().mean())
    assert figures["false_alerts_a_day"] == pytest.approx(alert[~attack].sum() * 86_400 / seconds)
    assert figures["clean_recall"] < figures["distinct"]["clean_recall"] - 0.1


def test_time_that_files_share_counts_once_and_time_between_them_not_at_all(policy, flows):
    hours = pd.to_datetime([0, 4, 1, 2, 3, 5, 100, 101], unit="h")
    benign = flows.query("label == 'BENIGN'").head(8).assign(timestamp=hours, source=list("aabbccdd"))
    assert aegislib.evaluate(policy, benign)["benign_seconds"] == 6 * 3600


def test_evaluate_repeats_the_figures_of_tune(policy, flows, task):
    figures = aegislib.evaluate(policy, flows.iloc[task.test.about["row"] - 1], queries=200)
    for name in ("clean_recall", "worst_case_recall", "certified_recall", "false_positive_rate", "intervals"):
        assert figures[name] == policy.metrics[name]
    nothing = {"pad": 0, "packets": 0, "delay": 0, "reshape": 1}
    attacks_only = aegislib.evaluate(policy, flows.query("label == 'Scan'"), queries=8, **nothing)
    assert attacks_only["false_positive_rate"] is None
    assert attacks_only["certified_recall"] == attacks_only["clean_recall"]
    assert aegislib.evaluate(policy, flows.assign(timestamp="39:35.1"), queries=8)["false_alerts_a_day"] is None


def test_attacking_a_sample_estimates_attacking_every_row(policy, flows, task):
    attacks, threat = task.train.attacks.distinct()[0], task.threat.scaled(0.05)
    every, some = (outcomes(policy.detector, threat, attacks, Effort(32, rows), 0) for rows in (10_000, 150))
    assert every["certified_recall"].equals(some["certified_recall"]) and some["worst_case_recall"].nunique() > 2
    assert some["worst_case_recall"].mean() == pytest.approx(every["worst_case_recall"].mean(), abs=0.04)


def test_a_family_left_out_is_not_trained_on(task, monkeypatch):
    trained_on, learners = [], unseen.learners
    monkeypatch.setattr(unseen, "learners", lambda rows, threat: trained_on.append(rows) or learners(rows, threat))
    found = unseen.unseen_families(task, {"plain": 1.0}, Effort(8))
    names = set(task.train.attacks.about["family"])
    assert sorted(name for rows in trained_on for name in names - set(rows.about["family"])) == sorted(names)
    assert {row["family"] for row in found} == names


def test_adversarial_training_helps_against_the_attack(task):
    rows, _ = kept_back(task, 600)
    threat, attacks, benign = task.threat, task.test.attacks.rows, task.test.benign.features()
    kept = []
    for trained_against in (threat.scaled(0), threat):
        booster = retrained(rows, trained_against, 0.05, 0)
        lowest, _ = worst_moves(booster.probability, threat, attacks, queries=128, seed=9)
        kept.append((lowest > booster.probability(benign).quantile(0.95)).double().mean())
    assert kept[1] > kept[0] + 0.1


@pytest.mark.parametrize("constant", [0.0, 1.0])
def test_alerting_on_everything_or_nothing_never_ranks_first(task, policy, constant):
    class Constant:
        def on(self, device):
            return self

        def probability(self, x):
            return torch.full((len(x),), constant)

    members, benign = {"constant": Constant(), "trees": policy.detector.heads["reshape"].trees}, task.train.benign
    outputs = torch.stack([member.probability(benign.features()) for member in members.values()], 1)
    bank = FlowBank.build(members, task.threat, task.test.attacks, outputs, benign.blocks(), 0.01, 0)
    assert bank.missed(torch.tensor([1.0, 0])) == 1
    assert tune_weights(bank)[0].parts["trees"] > 0


def test_a_users_own_models_are_weighted_calibrated_and_attacked(flows, tmp_path):
    earlier = aegislib.simulate_flows(1500, seed=5)
    features = aegislib.flow_features(earlier)
    models = {
        "forest": RandomForestClassifier(10, random_state=0).fit(features.iloc[:, :12], earlier["label"]),
        "network": initialised(nn.Sequential(nn.Linear(features.shape[1], 2)), 0),
    }
    own = aegislib.tune(flows, models=models, queries=32)
    assert own.metrics["certified_recall"] == 0 <= own.metrics["worst_case_recall"] < own.metrics["clean_recall"]
    assert own.metrics["clean_recall"] > 0.5
    own.save(tmp_path)
    assert aegislib.load_policy(tmp_path, models=models).score(flows).equals(own.score(flows))
    with pytest.raises(InputError, match="models="):
        aegislib.load_policy(tmp_path)
    leaky = RandomForestClassifier(2).fit(earlier[["dst_port"]], earlier["label"])
    for bad, message in ((leaky, "reads 'dst_port'"), (nn.Linear(3, 2), "cannot score"), ("model.pkl", "neither")):
        with pytest.raises(InputError, match=message):
            aegislib.tune(flows, models=bad)


def test_a_table_that_is_not_flows_runs_under_the_box_on_request(tmp_path):
    draws = np.random.default_rng(0)
    table = pd.DataFrame(draws.normal(size=(900, 3)), columns=["a", "b", "c"]).assign(label=np.arange(900) % 2)
    table["a"] += 4 * table["label"]
    with pytest.raises(InputError, match="--format table"):
        aegislib.tune(table)
    with pytest.raises(InputError, match="--eps"):
        aegislib.tune(table, format="table")
    boxed = aegislib.tune(table, format="table", eps=0.1, max_fpr=0.05, queries=64, thorough=False)
    assert 0.3 < boxed.metrics["certified_recall"] <= boxed.metrics["worst_case_recall"] < boxed.metrics["clean_recall"]
    boxed.save(tmp_path)
    assert aegislib.load_policy(tmp_path).score(table[["c", "b", "a"]]).equals(boxed.score(table))


def test_calibration_follows_drifted_traffic(policy):
    later = aegislib.simulate_flows(6000, seed=9).query("label == 'BENIGN'")
    later = later.assign(duration=later["duration"] / 30, iat_max=later["iat_max"] / 30, bwd_rst_flags=1.0)
    assert policy.score(later)["alert"].mean() > 0.02
    reset = aegislib.calibrate(policy, later[:2000].drop(columns="label"))
    assert reset.score(later[2000:])["alert"].mean() <= 0.015
    with pytest.raises(InputError, match="at least 299"):
        aegislib.calibrate(policy, later[:100])


def test_calibration_ignores_labelled_attacks(policy, flows):
    assert (
        aegislib.calibrate(policy, flows).threshold
        == aegislib.calibrate(policy, flows.query("label == 'BENIGN'")).threshold
    )
