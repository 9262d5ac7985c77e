"""Counts of flow starts: against brute force, in any batches, and through tuning."""

import numpy as np
import pandas as pd
import pytest
import torch

import aegislib
from aegislib import InputError
from aegislib.flows import counts as counting
from aegislib.flows.counts import KINDS, STAGGERS, Counts
from aegislib.flows.schema import rows_in_context
from aegislib.flows.tally import Tally
from aegislib.policy.outcomes import proved
from aegislib.policy.report import report_page
from aegislib.policy.summary import summary_text
from aegislib.threats.attack import towards_faces


def random_log(n, seed, hosts=4):
    """Lines come up to 100 s late, as a meter's do."""
    draws = np.random.default_rng(seed)
    seconds = 1.7e9 + np.linspace(0, 400, n) - draws.exponential(15, n).clip(max=100)
    ends = {name: [f"192.0.2.{k}" for k in draws.integers(hosts, size=n)] for name in ("src_ip", "dst_ip")}
    numbers = {"dst_port": draws.choice([22, 80, 443], n), "protocol": draws.choice([6.0, 17.0], n)}
    return pd.DataFrame({"timestamp": pd.to_datetime(seconds, unit="s"), **ends, **numbers, "source": ""})


def counted(log, sizes=None, follower=None):
    follower = follower or Counts(60).follower(None)
    parts = [log[start : start + sizes] for start in range(0, len(log), sizes)] if sizes else [log]
    found = [follower(part, {"protocol": torch.tensor(part["protocol"].to_numpy())}) for part in parts]
    return np.concatenate([np.stack(list(each.values()), 1) for each in found])


def by_definition(log):
    second, expected = log["timestamp"].to_numpy("M8[s]").astype(int), np.zeros((len(log), len(KINDS)))
    columns = {name: log[name].to_numpy() for name in log}
    for row in range(len(log)):
        for k, (shared, varied, _) in enumerate(KINDS.values()):
            alike = np.all([columns[name] == columns[name][row] for name in shared], 0) & (np.arange(len(log)) <= row)
            for shift in range(0, 60, 60 // STAGGERS):
                inside = alike & ((second + shift) // 60 == (second[row] + shift) // 60)
                count = len(set(columns[varied][inside])) if varied else inside.sum()
                expected[row, k] = max(expected[row, k], count)
    return expected


@pytest.mark.parametrize("seed", range(3))
def test_counts_equal_their_definition_in_batches_of_any_size(seed):
    expected = by_definition(log := random_log(300, seed))
    assert expected.max() > 10 and all((counted(log, size) == expected).all() for size in (None, 1, 7, 128))


def test_counts_do_not_depend_on_how_the_log_writes_its_values():
    log = random_log(300, 0)
    text = log.assign(
        timestamp=log["timestamp"].dt.strftime("%d/%m/%Y %H:%M:%S"), dst_port=log["dst_port"].astype("str")
    )
    follower = Counts(60).follower(None)
    assert (np.r_[counted(log[:150], follower=follower), counted(text[150:], follower=follower)] == counted(log)).all()
    at_midnight = log.assign(timestamp=log["timestamp"] + pd.Timedelta(minutes=104))
    undated = at_midnight.assign(timestamp=at_midnight["timestamp"].dt.strftime("%H:%M:%S"))
    assert at_midnight["timestamp"].dt.day.nunique() == 2 and (counted(undated, 9) == counted(at_midnight)).all()


def test_decoys_never_lower_a_count():
    log, decoys = random_log(500, 1), random_log(2000, 2, hosts=9)
    mixed = pd.concat([log.set_axis(4 * log.index + 0.5), decoys]).sort_index()
    assert (counted(mixed)[mixed.index % 1 > 0] >= counted(log)).all()


def test_memory_is_bounded_under_a_scan_and_a_live_count_is_kept(monkeypatch):
    monkeypatch.setattr(counting, "REMEMBERED", 500)
    log = random_log(20_000, 0).assign(timestamp=pd.Timestamp("2024-01-01"), dst_ip="192.0.2.1")
    log["src_ip"] = ["steady" if k % 400 == 0 else f"scanner {k}" for k in range(len(log))]
    follower = Counts(60).follower(None)
    found = counted(log, 333, follower)
    held = [len(part.keys) for tally in follower._tallies.values() for part in vars(tally).values()]
    assert max(held) <= 500 and (found == counted(log)).all()
    assert found[::400, list(KINDS).index("source_flows")].tolist() == list(range(1, 51))


def test_keys_that_differ_only_in_their_low_bits_are_told_apart():
    assert Tally().add(np.array([3, 2, 3, 2, 1, 3], np.uint64)).tolist() == [1, 1, 2, 2, 1, 3]


def test_counts_prove_a_scan_that_no_single_flow_can(scan_log, context_policy):
    alone = aegislib.tune(scan_log, queries=16, thorough=False).metrics
    metrics = context_policy.metrics
    assert alone["certified_recall"] < 0.2 and metrics["certified_recall"] > 0.9 and metrics["context"]["kept"]
    assert metrics["false_positive_rate"] <= 0.015 and "--context" in summary_text(alone)
    assert "Seeing across flows" in report_page(context_policy)


def test_the_reported_slowdown_is_about_what_a_slower_scan_needs(scan_log, context_policy):
    (row,), scan = context_policy.metrics["slowdown"], scan_log[scan_log["label"] == "Scan"]

    def recall(factor):
        start = scan["timestamp"].min()
        return context_policy.score(scan.assign(timestamp=start + (scan["timestamp"] - start) * factor))["alert"].mean()

    assert recall(row["unedited"] / 4) > 0.5 > recall(row["unedited"] * 2) and row["edited"] <= row["unedited"]


def test_no_move_leaves_the_bounds_or_beats_a_proof(scan_log, context_policy):
    threat, detector = context_policy.threat, context_policy.detector
    rows = rows_in_context(scan_log, threat.schema, threat.schema.context.follower(None))[0][::10]
    moves = towards_faces(threat, torch.rand(len(rows), 64, threat.dim, generator=torch.Generator().manual_seed(0)))
    x, (low, high), safe = threat.apply(rows, moves), threat.bounds(rows), proved(detector, threat, rows)
    counts = [threat.schema.feature_names.index(name) for name in KINDS]
    assert ((x >= low[:, None]) & (x <= high[:, None]))[..., counts].all()
    assert (x.amin(1) == low)[:, counts].float().mean() > 0.9 and (low < threat.schema.features(rows))[:, counts].any()
    assert safe.any() and (detector.score(x[safe].flatten(0, 1)) > detector.threshold).all()


def test_counts_that_do_not_help_are_left_out(scan_log):
    is_scan = scan_log["label"] == "Scan"
    plain_to_see = scan_log.assign(fwd_bytes=scan_log["fwd_bytes"] + 1e8 * is_scan)
    policy = aegislib.tune(plain_to_see, context=True, queries=16, thorough=False)
    assert policy.id == aegislib.tune(plain_to_see, queries=16, thorough=False).id
    assert not policy.metrics["context"]["kept"] and len(policy.score(scan_log[:1].drop(columns="src_ip"))) == 1


def test_evaluate_calibrate_and_score_see_the_same_counts(scan_log, context_policy, tmp_path):
    context_policy.save(tmp_path)
    policy, is_scan = aegislib.load_policy(tmp_path), scan_log["label"] == "Scan"
    answers, stream = policy.score(scan_log), policy.stream()
    assert pd.concat([stream.score(scan_log[k : k + 777]) for k in range(0, len(scan_log), 777)]).equals(answers)
    figures = aegislib.evaluate(policy, scan_log, queries=1)
    assert figures["clean_recall"] == pytest.approx(answers["alert"][is_scan].mean())
    assert figures["false_positive_rate"] == pytest.approx(answers["alert"][~is_scan].mean())
    assert aegislib.calibrate(policy, scan_log, max_fpr=0.05).threshold in answers["score"][~is_scan].to_numpy()


def test_input_that_cannot_give_context_is_refused(scan_log, context_policy):
    gap = scan_log.assign(src_ip=scan_log["src_ip"].mask(scan_log.index == 4))
    for flows, message in (
        (scan_log.drop(columns="dst_ip"), "has no dst_ip column"),
        (gap, "data row 5, which lacks a source address"),
        (scan_log.assign(timestamp=pd.NaT), "lacks a start time"),
    ):
        for use in (context_policy.score, lambda flows: aegislib.tune(flows, context=True)):
            with pytest.raises(InputError, match=message):
                use(flows)
    with pytest.raises(InputError, match=r"policy\.stream"):
        context_policy.score(scan_log[:1])
    with pytest.raises(InputError, match="at least 150 seconds"):
        aegislib.tune(scan_log.assign(timestamp=scan_log["timestamp"].min()), context=True)


def test_a_shuffled_log_is_said_to_look_like_a_sample(scan_log, context_policy):
    shuffled = aegislib.tune(scan_log.sample(frac=1, random_state=0), context=True, queries=1, thorough=False)
    assert "as in a sample" in str(shuffled.metrics["verdict"]) and "sample" not in str(
        context_policy.metrics["verdict"]
    )
