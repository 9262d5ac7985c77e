from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from sklearn.ensemble import RandomForestClassifier
from torch import nn

import aegislib
from aegislib import InputError
from aegislib.attacks.table_search import towards_faces, worst_moves
from aegislib.defence.candidates import trainer_for, validation_bank, without_family
from aegislib.defence.cap import allowed_alerts, benign_rows_needed, capped_threshold
from aegislib.defence.certificates import certified
from aegislib.defence.measures import wilson
from aegislib.defence.rows import joined
from aegislib.defence.task import prepare
from aegislib.defence.weighting import missed_attacks, tune_weights
from aegislib.models.classifier import initialised
from aegislib.models.ensemble import Detector


@pytest.fixture(scope="module")
def task(flows):
    return prepare(flows)


@pytest.fixture(scope="module")
def trainer(task):
    return trainer_for(task.train, task.threat, 0.01, 0)


@pytest.fixture(scope="module")
def bank(task, trainer):
    return validation_bank(trainer, ["forest", "perceptron", "retrained", "monotone"], task.validation)


def test_the_cap_holds_with_the_stated_confidence():
    """On uniform scores the true false-positive rate of a threshold t is exactly 1 - t."""
    scores = torch.rand(4000, 1000, generator=torch.Generator().manual_seed(0))
    assert 0.015 < (1 - capped_threshold(scores, 0.01) > 0.01).float().mean() < 0.05
    for rows in (299, 1000, 54_321):
        k = allowed_alerts(rows, 0.01)
        assert stats.beta.sf(0.01, k + 1, rows - k) <= 0.05 < stats.beta.sf(0.01, k + 2, rows - k - 1)
    assert benign_rows_needed(0.01) == 299
    with pytest.raises(InputError, match="at least 299"):
        allowed_alerts(298, 0.01)


def test_wilson_matches_scipy():
    assert wilson(7 / 50, 50) == pytest.approx(list(stats.binomtest(7, 50).proportion_ci(method="wilson")), abs=1e-6)


def test_no_row_is_on_both_sides_and_order_does_not_matter(flows, task):
    again = prepare(pd.concat([flows, flows]).sample(frac=1, random_state=0))
    assert all(torch.equal(getattr(task, part).rows, getattr(again, part).rows) for part in ("train", "test"))
    assert again.account["duplicates"] == len(flows) + task.account["duplicates"]
    last, first = (part.about.groupby("family")["timestamp"] for part in (task.train, task.test))
    assert (last.max() < first.min()).all()


def test_thinning_keeps_small_families_and_the_total_weight(task):
    thinned, sizes = task.train.thinned(700, 0, 0), task.train.attacks.about["family"].value_counts()
    assert 690 <= len(thinned) <= 700 and (thinned.about["family"] == sizes.idxmin()).sum() == sizes.min()
    assert thinned.about.groupby("family")["weight"].sum().to_dict() == pytest.approx(sizes.to_dict())


def test_no_edit_beats_a_certificate(task, bank):
    rows, small = task.test.attacks.rows, task.threat.scaled(0.02)
    cases = [(weights, small) for weights in (*torch.eye(4), torch.full((4,), 0.25))]
    for weights, threat in cases + [(weights, task.threat) for weights in torch.eye(4)[2:]]:
        detector = bank.sharpened().detector(weights.double()).pruned()
        bounds = detector.lowest(*threat.bound(rows, 0 * threat.limits(rows), threat.limits(rows)))
        detector = replace(detector, threshold=0.999 * float(bounds.quantile(0.8)))  # where proofs are tight
        proved = rows[certified(detector, threat, rows, splits=16)]
        assert len(proved) > 5
        lowest, _ = worst_moves(detector.score, threat, proved, queries=700, seed=1)
        assert (lowest > detector.threshold).all()


def test_no_edit_of_any_size_lowers_a_monotone_score(task, bank):
    rows, huge, member = task.test.rows, task.threat.scaled(1000), bank.members["monotone"]
    unit = towards_faces(huge, torch.rand(len(rows), 50, 8, generator=torch.Generator().manual_seed(0)))
    edited = member.probability(huge.apply(rows, huge.decode(rows, unit)).flatten(0, 1)).view(len(rows), -1)
    clean = member.probability(huge.schema.features(rows))
    assert (edited >= clean[:, None]).all()
    assert torch.equal(member.lowest(*huge.bound(rows, 0 * huge.limits(rows), huge.limits(rows))), clean)


def test_hardening_banks_real_evasions_until_they_dry_up(trainer, bank):
    assert trainer.fallen[0] > 0 and trainer.fallen[-1] < trainer.fallen[0]
    assert all(trainer.is_attack[rows].all() for rows, _ in trainer.found)


@pytest.mark.parametrize("constant", [0.0, 1.0])
def test_alerting_on_everything_or_nothing_never_ranks_first(bank, constant):
    class Constant:
        def on(self, device):
            return self

        def probability(self, x):
            return torch.full((len(x),), constant)

    def spoilt(outputs):
        return torch.stack([torch.full_like(outputs[:, 0], constant), outputs[:, 3]], 1)

    members = {"constant": Constant(), "monotone": bank.members["monotone"]}
    rigged = replace(
        bank, members=members, attacked=[spoilt(each) for each in bank.attacked], benign=spoilt(bank.benign)
    )
    assert missed_attacks(rigged)(torch.tensor([1.0, 0])) == 1
    assert "monotone" in tune_weights(rigged, missed_attacks(rigged))[0].members


def test_hardening_gets_recall_back(policy):
    after, plain = policy.metrics, policy.metrics["before"]["plain"]
    assert plain["worst_case_recall"] < plain["clean_recall"] - 0.2
    assert after["worst_case_recall"] > plain["worst_case_recall"] + 0.15
    assert (
        after["clean_recall"] > 2 * after["certified_recall"]
    )  # proofs are not bought with the recall on unedited attacks
    assert after["false_positive_rate"] <= 0.02
    for stage in (after, plain):
        assert stage["certified_recall"] <= stage["worst_case_recall"] <= stage["clean_recall"]
        assert (np.diff([point["worst_case_recall"] for point in stage["by_size"]]) <= 0).all()
    unseen = {row["family"]: row["clean_recall"] for row in after["unseen_families"]}
    assert len(unseen) == 6 and np.mean(list(unseen.values())) < after["clean_recall"] - 0.1


def test_test_rows_never_reach_the_detector(flows, task, policy):
    spoilt = flows.copy()
    alone = ~flows.duplicated([*task.threat.schema.columns, "label"], keep=False)
    spoilt.loc[alone & flows.index.isin(task.test.about["row"] - 1), "bwd_bytes"] += 12_345
    other = aegislib.tune(spoilt, queries=16, thorough=False)
    assert other.threshold == policy.threshold and other.score(flows).equals(policy.score(flows))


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
    later = later.assign(duration=later["duration"] * 30, bwd_rst_flags=1.0)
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


def test_evaluate_repeats_the_figures_of_tune(policy, flows, task):
    figures = aegislib.evaluate(policy, flows.iloc[joined(task.test).about["row"] - 1], queries=200)
    assert all(
        figures[name] == policy.metrics[name] for name in ("clean_recall", "certified_recall", "false_positive_rate")
    )
    attacks_only = aegislib.evaluate(policy, flows.query("label == 'Scan'"), pad=0, packets=0, delay=0, queries=8)
    assert attacks_only["false_positive_rate"] is None
    assert attacks_only["certified_recall"] == attacks_only["clean_recall"]


def test_a_family_left_out_leaves_no_trace(task):
    """Swapping its rows for others changes nothing, in the members that learn from earlier fits too."""
    data = task.train.thinned(300, 800, 0)
    gone = torch.tensor((data.about["family"] == "Beacon").to_numpy())
    swapped = replace(data, rows=torch.where(gone[:, None], data.rows.roll(1, 0), data.rows))
    scores = []
    for rows in (data, swapped):
        trainer = trainer_for(rows, task.threat, 0.01, 0)
        members = {name: trainer.member(name) for name in ("focused", "retrained")}
        refitted = without_family(Detector(members, torch.tensor([0.5, 0.5]), 0.5), trainer, "Beacon")
        scores.append(refitted.score(task.threat.schema.features(task.test.rows)))
    assert torch.equal(*scores)
