"""`aegis score` as an engineer runs it: on a pipe, into a SIEM, with reasons and warnings."""

import gzip
import io
import json
import signal
import subprocess
import sys

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import torch

import aegislib
from aegislib import InputError
from aegislib.cli import main
from aegislib.flows.schema import repaired_rows
from aegislib.policy import alert_watch
from aegislib.policy.reasons import _words
from aegislib.study.reading_speed import as_zeek

AEGIS = [sys.executable, "-c", "import sys, aegislib.cli; sys.exit(aegislib.cli.main())"]


@pytest.fixture
def following(context_policy, tmp_path):
    """A running `aegis score POLICY - --out -`. A test that waits on it for ever is ended by an alarm."""
    context_policy.save(tmp_path)
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([*AEGIS, "score", str(tmp_path), "-", "--out", "-"], **pipes) as process:
        earlier = signal.signal(signal.SIGALRM, lambda *_: process.kill())
        signal.alarm(120)
        yield process
        signal.alarm(0)
        signal.signal(signal.SIGALRM, earlier)
        process.kill()


def send(process, lines):
    process.stdin.write(b"".join(lines))
    process.stdin.flush()


@pytest.fixture
def lines(scan_log):
    return scan_log[:400].drop(columns="source").to_csv(index=False).encode().splitlines(keepends=True)


def test_a_pipe_is_answered_line_by_line_as_the_file_is(following, lines, scan_log, context_policy):
    send(following, lines[:2])
    answered = [following.stdout.readline(), following.stdout.readline()]
    for start, end in ((2, 3), (3, 4), (4, 200), (200, 401)):
        send(following, lines[start:end])  # nothing more is sent until these are answered
        answered += [following.stdout.readline() for _ in range(start, end)]
    no_time, no_number = b"," + lines[1].partition(b",")[2], lines[1].replace(b".0,", b"x,")
    send(following, [b"a broken line\n", no_time, no_number, lines[1][:40]])
    following.stdin.close()
    said = following.stderr.read().decode()
    assert following.wait() == 0 and following.stdout.read() == b"" and "among 400 flows" in said
    assert "which lacks a start time" in said and "is not a number" in said
    assert "skipped the row that starts 'a broken line'" in said and "the last line, which is cut short" in said
    piped, whole = (
        pd.read_csv(io.BytesIO(b"".join(answered))),
        context_policy.score(scan_log),
    )
    assert piped["score"].equals(whole["score"][:400]) and piped["reason"].fillna("").equals(whole["reason"][:400])
    assert piped["alert"].any() and set(piped["policy"].astype("str")) == {context_policy.id}


@pytest.mark.parametrize("request_to_stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_answers_the_whole_lines_that_were_sent(following, lines, request_to_stop):
    send(following, lines[:2])
    assert following.stdout.readline().startswith(b"source,row,")
    send(following, [*lines[2:100], lines[100][:-2]])
    following.send_signal(request_to_stop)
    assert len(following.stdout.readlines()) == 99 and following.wait() == 0
    assert b"among 99 flows" in following.stderr.read()


def test_a_reader_that_closes_the_pipe_ends_it_quietly(following, lines):
    send(following, lines[:2])
    following.stdout.readline()
    following.stdout.close()
    send(following, lines[2:4])
    assert following.wait() == 0 and following.stderr.read() == b""


def test_json_lines_hold_the_alerts_under_elastic_common_schemas_names(policy, saved, flows, as_written, tmp_path):
    as_written.to_csv(path := tmp_path / "flows.csv", index=False)
    for _ in range(2):  # its own output may be replaced
        assert main(["score", str(saved), str(path), "--out", str(tmp_path / "a.jsonl.gz"), "--alerts-only"]) == 0
    written = pd.json_normalize(
        [json.loads(line) for line in gzip.decompress((tmp_path / "a.jsonl.gz").read_bytes()).splitlines()]
    )
    expected = policy.score(flows).query("alert == 1")
    pairs = {"source.ip": "src_ip", "destination.port": "dst_port", "aegis.score": "score", "event.reason": "reason"}
    assert all(written[theirs].tolist() == expected[ours].tolist() for theirs, ours in pairs.items())
    assert pd.to_datetime(written["@timestamp"]).dt.tz_localize(None).tolist() == expected["timestamp"].tolist()
    assert set(written["event.kind"]) == {"alert"} and set(written["rule.id"]) == {policy.id}
    assert (written["aegis.row"] - 1).tolist() == expected.index.tolist()


def test_the_identifier_follows_the_detector_and_its_threshold(policy, saved, flows):
    assert aegislib.load_policy(saved).id == policy.id != aegislib.calibrate(policy, flows, max_fpr=0.1).id


def test_an_alert_names_its_family_and_the_features_that_raised_its_score(policy):
    flows = aegislib.simulate_flows(3000, seed=5)
    answers = policy.score(flows)
    alerting = (answers["alert"] == 1).to_numpy()
    caught = alerting & (flows["label"] != "BENIGN")
    assert (answers["family"] == flows["label"])[caught].mean() > 0.9
    assert (answers[~alerting][["family", "reason"]] == "").all(axis=None)

    # Giving the three most credited features their usual values lowers the score more than a later three do.
    schema, detector, usual = policy.threat.schema, policy.detector, policy.explainer.usual
    x = schema.features(repaired_rows(flows[alerting], schema)[0])
    scores, credit = detector.explained(x, usual)
    rank = credit.argsort(1, descending=True).argsort(1)
    most, later = (scores - detector.score(torch.where(rank // 3 == k, usual, x)) for k in (0, 2))
    assert most.mean() > max(2, 1.25 * later.mean())
    firsts = [_words(schema.feature_names[k]) for k in credit.argmax(1)]
    assert (
        np.mean([reason.startswith(first) for reason, first in zip(answers["reason"][alerting], firsts, strict=True)])
        > 0.99
    )


def test_credits_add_up_to_the_sum_less_the_benign_mean(policy, flows):
    x = torch.tensor(aegislib.flow_features(flows).to_numpy())
    for head in policy.detector.heads.values():
        trees = head.trees.knowing(x[:500])
        np.testing.assert_allclose(trees.credit(x).sum(1), trees.total(x) - trees.total(x[:500]).mean(), atol=0.02)


def test_score_warns_of_a_rate_far_above_the_cap_and_sums_up_by_source(saved, as_written, tmp_path, capsys, policy):
    is_benign = as_written["Label"] == "BENIGN"
    for flows, warned in ((as_written[is_benign], False), (as_written.sort_values("Label"), True)):
        flows.to_csv(tmp_path / "flows.csv", index=False)
        assert main(["score", str(saved), str(tmp_path / "flows.csv"), "--out", str(tmp_path / "a.csv")]) == 0
        said = capsys.readouterr()
        assert ("far above the cap of 1.00%" in said.err) == warned
    by_source = policy.score(as_written).groupby("src_ip")["alert"].sum()
    assert said.out.splitlines()[3].split()[:2] == [repr(by_source.idxmax()), f"{by_source.max():,}"]


def test_the_summary_keeps_the_loudest_sources_in_bounded_memory(monkeypatch):
    monkeypatch.setattr(alert_watch, "KEPT_SOURCES", 100)
    totals = alert_watch.Totals()
    for batch in range(50):
        sources = ["loud"] * 5 + [f"{batch}.{k}" for k in range(80)]
        totals.add(pd.DataFrame({"src_ip": sources, "family": "Scan", "alert": 1, "repaired": 0}))
    assert len(totals._sources) <= 100 and totals.text("", "").splitlines()[3].split()[:2] == ["'loud'", "250"]


def test_calibrating_to_a_number_of_alerts_a_day(policy, scan_log):
    benign = scan_log[scan_log["label"] == "BENIGN"]  # two hours
    alerts = aegislib.calibrate(policy, benign, alerts_per_day=1200).score(benign)["alert"].sum()
    assert 70 < alerts <= 100
    for flows, daily, message in ((benign, 1, "allow more alerts"), (benign.drop(columns="timestamp"), 500, "times")):
        with pytest.raises(InputError, match=message):
            aegislib.calibrate(policy, flows, alerts_per_day=daily)


@pytest.mark.parametrize("scheduler", ["threads", "processes"])
def test_a_policy_scores_dasks_partitions(policy, as_written, scheduler):
    flows = dd.from_pandas(as_written, npartitions=4).loc[
        lambda table: table["Timestamp"] > as_written["Timestamp"][800]
    ]
    answers = flows.map_partitions(policy.score, meta=policy.score(flows.head(0))).compute(scheduler=scheduler)
    assert answers.equals(policy.score(flows.compute())) and 0 < len(answers) < 2250


def test_answers_keep_the_inputs_types_and_share_nothing_with_it(policy, flows):
    for given in (flows[:3].copy(), flows[:3].assign(timestamp=flows["timestamp"].dt.tz_localize("UTC"))):
        before, answers = given.copy(), policy.score(given)
        pd.testing.assert_frame_equal(answers[["timestamp", "src_ip"]], given[["timestamp", "src_ip"]])
        answers.loc[0, ["src_ip", "dst_port"]] = ["changed", 1]
        assert given.equals(before)


def test_batches_of_zeeks_json_may_lack_the_fields_that_it_leaves_unset(flows):
    zeek = as_zeek(flows)
    policy = aegislib.tune(zeek.assign(label=flows["label"]), queries=1, thorough=False)
    lone = zeek[:5].assign(duration=np.nan, resp_bytes=np.nan, orig_pkts=1, resp_pkts=0)
    assert policy.stream().score(lone.dropna(axis=1)).equals(policy.score(lone))


def test_one_bad_time_leaves_the_other_flows_theirs(saved, as_written, tmp_path, capsys):
    timed = as_written[:9].assign(Timestamp=[str(1.7e9 + k) if k != 4 else "abc" for k in range(9)])
    timed.to_csv(tmp_path / "flows.csv", index=False)
    assert main(["score", str(saved), str(tmp_path / "flows.csv"), "--out", str(tmp_path / "a.jsonl")]) == 0
    started = ["start" in json.loads(line)["event"] for line in (tmp_path / "a.jsonl").read_text().splitlines()]
    assert started == [k != 4 for k in range(9)] and "data row 5" in capsys.readouterr().err
