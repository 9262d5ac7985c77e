"""Auditing a user's model: against the model itself, across its formats, and against brute force."""

import itertools
import json
import re

import lightgbm
import numpy as np
import onnxmltools
import pandas as pd
import pytest
import skl2onnx
import torch
import xgboost
from onnxmltools.convert.common.data_types import FloatTensorType
from sklearn import ensemble
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

import aegislib
from aegislib import InputError
from aegislib.auditing.decision import decision_of
from aegislib.auditing.models import model_of
from aegislib.cli import main
from aegislib.detectors.tree_search import EVADED, PROVED
from aegislib.study.reading_speed import as_zeek

NUMBERS = ["duration", "orig_bytes", "resp_bytes", "orig_pkts", "orig_ip_bytes", "resp_pkts", "resp_ip_bytes"]
QUICK = {"queries": 64, "thorough": False}


@pytest.fixture(scope="module")
def zeek(flows):
    """Earlier flows to train on, and later ones to audit on."""
    table = (
        as_zeek(flows)
        .astype(dict.fromkeys(NUMBERS, float))
        .assign(label=flows["label"])
        .drop(columns=["service", "tunnel_parents"])
    )
    return table[::2], table[1::2].reset_index(drop=True)


def fitted(model, zeek, columns=NUMBERS, bare=False):
    table = zeek[0][columns]
    return model.fit(table.to_numpy() if bare else table, (zeek[0]["label"] != "BENIGN").astype(int))


def own_rates(alerts, table):
    return pd.Series(np.asarray(alerts, float)).groupby(table["label"].to_numpy() == "BENIGN").mean().tolist()


def figures(metrics):
    recalls = [
        stage[key] for stage in metrics["attackers"].values() for key in ("worst_case_recall", "certified_recall")
    ]
    return [metrics["clean_recall"], metrics["false_positive_rate"], *recalls]


@pytest.mark.parametrize("library", ["xgboost", "lightgbm", "scikit-learn"])
def test_an_estimator_its_file_and_its_onnx_export_give_the_same_figures(zeek, tmp_path, library):
    shape, later = [("x", FloatTensorType([None, len(NUMBERS)]))], zeek[1].fillna(0)
    zeek, forms = (zeek[0].fillna(0), later), [tmp_path / "model.onnx"]
    if library == "xgboost":
        model = fitted(xgboost.XGBClassifier(n_estimators=30), zeek, bare=True)
        model.save_model(tmp_path / "model.json")
        exported, forms = (
            onnxmltools.convert_xgboost(model, initial_types=shape),
            [*forms, tmp_path / "model.json", model.get_booster()],
        )
    elif library == "lightgbm":
        model = fitted(lightgbm.LGBMClassifier(n_estimators=30, verbose=-1), zeek, bare=True)
        model.booster_.save_model(tmp_path / "model.txt")
        exported, forms = (
            onnxmltools.convert_lightgbm(model, initial_types=shape),
            [*forms, tmp_path / "model.txt", model.booster_],
        )
    else:
        model = fitted(ensemble.RandomForestClassifier(11, random_state=0), zeek, bare=True)
        exported = skl2onnx.to_onnx(model, np.zeros((1, len(NUMBERS)), np.float32))
    forms[0].write_bytes(exported.SerializeToString())

    first, *others = (aegislib.audit(form, later, inputs=NUMBERS, **QUICK) for form in [model, *forms])
    assert figures(first)[:2] == pytest.approx(own_rates(model.predict(later[NUMBERS].to_numpy()), later))
    assert first["certified_recall"] <= first["worst_case_recall"] < first["clean_recall"]
    for other in others:
        assert other["model"]["proofs"] and figures(other) == pytest.approx(figures(first), abs=0.005)
        assert [row["cheapest"] for row in other["cheapest_edits"]] == [
            row["cheapest"] for row in first["cheapest_edits"]
        ]


TREE_MODELS = {
    "forest": lambda: ensemble.RandomForestClassifier(7, random_state=0),
    "histogram": lambda: ensemble.HistGradientBoostingClassifier(max_iter=20, min_samples_leaf=3),
    "gradient": lambda: ensemble.GradientBoostingClassifier(n_estimators=30, random_state=0),
    "xgboost": lambda: xgboost.XGBClassifier(n_estimators=20),
    "lightgbm": lambda: lightgbm.LGBMClassifier(n_estimators=20, min_child_samples=3, verbose=-1),
}


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("name", TREE_MODELS)
def test_boxes_are_decided_as_by_trying_every_point(name, classes):
    draws, values = np.random.default_rng(0), np.arange(6.0) if name == "gradient" else np.r_[np.arange(6.0), np.nan]
    x = draws.choice(values, (600, 4))
    y = (np.nan_to_num(x, nan=2) @ [1, 1, -1, 0.5] + draws.normal(0, 1.5, 600) > 2) * draws.integers(1, classes, 600)
    model = TREE_MODELS[name]().fit(x, y)
    sums = decision_of(model_of(model), pd.DataFrame(x), None, 0, None).tree_sums()
    points = np.array(list(itertools.product(values, repeat=4)))
    totals, alerts = np.array([each.at(points) for each in sums]), model.predict(points) != 0
    assert len(sums) == classes - 1 and ((totals.max(0) > 0) == alerts)[np.abs(totals.max(0)) > 1e-5].all()

    low = draws.integers(0, 5, (300, 4)).astype(float)
    high, optional = low + draws.integers(0, 3, (300, 4)), (draws.random((300, 4)) < 0.1) & (name != "gradient")
    inside = (
        ((points >= low[:, None]) & (points <= high.clip(max=5)[:, None])) | (np.isnan(points) & optional[:, None])
    ).all(2)
    expected = np.where((inside & (totals[0] <= 1e-5)).any(1), EVADED, PROVED)
    assert len(set(expected)) == 2 and (sums[0].decide_with_missing(low, high.clip(max=5), optional) == expected).all()


def test_the_worst_case_and_the_cheapest_edit_equal_brute_force():
    """Unanswered UDP flows draw no reaction, so every edit of them can be listed by hand."""
    draws, n = np.random.default_rng(0), 900
    family = np.repeat(["BENIGN", "small", "large"], [600, 150, 150])
    packets = np.where(family == "BENIGN", draws.integers(1, 4, n), np.where(family == "small", 2, 1))
    size = np.select(
        [family == "small", family == "large"],
        [draws.integers(30, 50, n), draws.integers(1300, 1400, n)],
        draws.integers(58, 400, n),
    )
    table = pd.DataFrame(
        {"PROTOCOL": 17, "IN_PKTS": packets, "IN_BYTES": packets * size, "OUT_PKTS": 0, "OUT_BYTES": 0}
    )
    table = table.assign(FLOW_DURATION_MILLISECONDS=0, Label=family)
    columns = ["IN_PKTS", "IN_BYTES"]
    forest = ensemble.RandomForestClassifier(5, random_state=0).fit(table[columns], family != "BENIGN")
    metrics = aegislib.audit(forest, table, pad=30, packets=1, delay=0, reshape=1, thorough=False)

    def passes(rows):
        return ~forest.predict(pd.DataFrame(rows, columns=columns))

    attacks = table[family != "BENIGN"][columns].to_numpy()
    every = [[(p + k, b + extra) for k in (0, 1) for extra in range(28 * k, 30 * p + 58 * k + 1)] for p, b in attacks]
    survived = np.mean([not passes(rows).any() for rows in every])
    assert 0 < survived < 1 and metrics["certified_recall"] == metrics["worst_case_recall"] == pytest.approx(survived)
    small = table[family == "small"][columns].to_numpy()
    fallen = np.maximum.accumulate([passes(small + np.array([0, 2 * pad])) for pad in range(31)]).mean(1)
    found = {row["family"]: row for row in metrics["cheapest_edits"]}
    assert (
        found["small"]["cheapest"] == f"{np.argmax(fallen >= 0.5)} bytes of padding"
        and "padding" in found["large"]["no_effect"]
    )


def test_edited_rows_are_written_back_in_the_meters_own_columns(as_written):
    seen = []

    def model(table):
        seen.append(table)
        return (table["Fwd Packet Length Mean"] < 60) | (table["Flow Duration"] < 0)

    table = as_written[:600].assign(
        **{
            "FWD Init Win Bytes": np.arange(600),
            "Label": np.where(as_written["Fwd Packet Length Mean"][:600] < 60, "attack", "benign"),
        }
    )
    aegislib.audit(model, table, queries=32, thorough=False)
    assert seen[0].sort_values("FWD Init Win Bytes", ignore_index=True).equals(table.drop(columns="Label"))
    rows = pd.concat(seen).query("`Flow Duration` > 0")
    sent, volume = (
        rows["Total Length of Fwd Packet"],
        rows["Total Length of Fwd Packet"] + rows["Total Length of Bwd Packet"],
    )
    assert not sent.isin(table["Total Length of Fwd Packet"]).all()
    np.testing.assert_allclose(rows["Fwd Packet Length Mean"], sent / rows["Total Fwd Packet"])
    np.testing.assert_allclose(rows["Flow Bytes/s"], volume / rows["Flow Duration"] * 1e6)


def test_zeeks_units_and_payload_follow_an_edit(zeek):
    seen = []
    model = fitted(xgboost.XGBClassifier(n_estimators=5), zeek)
    aegislib.audit(
        lambda t: (seen.append(t), model.predict_proba(t[NUMBERS]))[1], zeek[1], packets=0, reshape=1, **QUICK
    )
    rows = pd.concat(seen).merge(zeek[1], on=["uid", "ts"], suffixes=("", " was")).dropna(subset="duration was")
    padding, delay = (rows[name] - rows[f"{name} was"] for name in ("orig_ip_bytes", "duration"))
    assert padding.max() > 250 and 4 < delay.max() <= 5.000001
    assert (rows["orig_bytes"] - rows["orig_bytes was"] == padding).mean() > 0.9  # but for the `free` attacker's


def test_a_pipeline_keeps_its_own_preprocessing_and_threshold(zeek):
    logs = FunctionTransformer(lambda table: np.log1p(table.fillna(0)))
    steps = make_column_transformer((OneHotEncoder(), ["proto"]), (logs, NUMBERS))
    pipeline = make_pipeline(steps, LogisticRegression(max_iter=1000))
    later, columns = zeek[1], ["proto", *NUMBERS]
    for model in (pipeline, FixedThresholdClassifier(pipeline, threshold=0.7)):
        metrics = aegislib.audit(fitted(model, zeek, columns), later, **QUICK)
        assert figures(metrics)[:2] == pytest.approx(own_rates(model.predict(later[columns]), later))
        assert not metrics["model"]["proofs"] and metrics["certified_recall"] == 0
    chances = pipeline.predict_proba(later[columns])[:, 1]
    metrics = aegislib.audit(pipeline, later, threshold=0.3, **QUICK)
    assert figures(metrics)[:2] == pytest.approx(own_rates(chances > 0.3, later))


def test_a_torch_module_and_a_model_of_our_features(flows):
    class FewBytes(torch.nn.Module):
        def forward(self, x):
            return 100 - x[:, 0]

    labelled = flows.assign(label=flows["fwd_bytes"] < 100)
    metrics = aegislib.audit(FewBytes(), labelled, inputs="fwd_bytes", **QUICK)
    assert (metrics["clean_recall"], metrics["worst_case_recall"]) == (1, 0)
    features = aegislib.flow_features(flows)
    forest = ensemble.RandomForestClassifier(10, random_state=0).fit(features[::2], flows["label"][::2])
    metrics = aegislib.audit(forest, flows[1::2], **QUICK)
    assert metrics["model"]["proofs"] and figures(metrics)[:2] == pytest.approx(
        own_rates(forest.predict(features[1::2]) != "BENIGN", flows[1::2])
    )


def test_columns_that_flatter_a_model_are_listed_and_the_free_ones_are_set(as_written):
    is_attack = as_written["Label"] != "BENIGN"
    for column, why, left in (("FWD Init Win Bytes", "for free", 0), ("Idle Max", "cannot recompute", 1)):
        table = as_written.assign(**{"FWD Init Win Bytes": 1, "Idle Max": 1} | {column: 1 + is_attack})
        metrics = aegislib.audit(lambda rows, column=column: rows[column] > 1, table, **QUICK)
        (row,) = metrics["leans_on"]["inputs"]
        assert (
            (row["column"], row["lost"]) == (column, 1) and why in row["why"] and metrics["verdict"]["result"] != "pass"
        )
        assert (metrics["worst_case_recall"], metrics["attackers"]["free"]["worst_case_recall"]) == (1, left)


def test_a_model_that_cannot_be_judged_is_refused(zeek, tmp_path):
    earlier, later = (each.fillna(0) for each in zeek)
    forest = ensemble.RandomForestClassifier(10, random_state=0)
    is_benign, noise = earlier["label"] == "BENIGN", np.random.default_rng(0)
    for labels, message, way_out in (
        (is_benign.astype(int), "other way round", 1),
        (np.where(is_benign, "a", "b"), "unclear which", "a"),
        (np.where(is_benign, 2, earlier.index % 4 // 2), "unclear which", 2),
    ):
        forest.fit(earlier[NUMBERS], labels)
        with pytest.raises(InputError, match=message):
            aegislib.audit(forest, later, **QUICK)
        metrics = aegislib.audit(forest, later, benign_class=way_out, **QUICK)
        assert metrics["model"]["proofs"]
        assert figures(metrics)[:2] == pytest.approx(own_rates(forest.predict(later[NUMBERS]) != way_out, later))
    (tmp_path / "model.pkl").write_bytes(b"\x80\x04")
    for model, message in (
        (lambda table: noise.random(len(table)), "two answers for the same flow"),
        (lambda table: table["orig_ip_bytes"].rank(pct=True), "two answers for the same flow"),
        (lambda table: table["id.orig_p"] % 2 == 0, "does not separate"),
        (lambda table: table["orig_ip_bytes"], "--threshold"),
        (lambda table: table["absent"], "cannot score these flows: KeyError"),
        (ensemble.RandomForestClassifier(2).fit(earlier[NUMBERS[:3]].to_numpy(), ~is_benign), "--inputs"),
        (
            ensemble.RandomForestClassifier(2).fit(earlier[NUMBERS].add_prefix("log "), ~is_benign),
            "some of their files, lack",
        ),
        (tmp_path / "model.pkl", "is a pickle"),
    ):
        with pytest.raises(InputError, match=message):
            aegislib.audit(model, later, **QUICK)


def test_the_command_reports_sizes_and_no_row(zeek, tmp_path, capsys, monkeypatch):
    model = fitted(xgboost.XGBClassifier(n_estimators=10), zeek)
    model.save_model(tmp_path / "model.json")
    later = zeek[1].assign(label=zeek[1]["label"].replace("Flood", "<b>Flood</b>"))
    (tmp_path / "conn.log").write_text("#fields\t" + later.to_csv(sep="\t", index=False, na_rep="-"))
    loads = "import xgboost\nmodel = xgboost.XGBClassifier()\nmodel.load_model('model.json')\n"
    (tmp_path / "their_code.py").write_text(f"{loads}def score(t): return model.predict_proba(t[{NUMBERS}])[:, 1]\n")
    monkeypatch.chdir(tmp_path)
    for given in (["their_code:score", "--quick"], ["model.json"]):
        assert main(["audit", given[0], "conn.log", "--out", "audit", "--queries", "32", *given[1:]]) == 0
        metrics = json.loads((tmp_path / "audit/metrics.json").read_text())
        assert figures(metrics)[:2] == pytest.approx(own_rates(model.predict(later[NUMBERS]), later))
    page, said = (tmp_path / "audit/report.html").read_text(encoding="utf-8"), capsys.readouterr().out
    words = next(row["cheapest"] for row in metrics["cheapest_edits"] if row["cheapest"])
    assert words in page and words in said and "&lt;b&gt;Flood" in page and "certified_recall" in metrics["tuned"]
    assert not re.search(r"\d+\.\d+\.\d+\.\d+", page + json.dumps(metrics))


def test_files_that_spell_their_columns_differently_are_read_alike(as_written, tmp_path):
    table = as_written.assign(**{"Src IP": np.arange(len(as_written)) % 7})
    columns, is_attack = ["Flow Duration", "Fwd Packet Length Mean", "Flow Bytes/s"], table["Label"] != "BENIGN"
    model = xgboost.XGBClassifier(n_estimators=10).fit(table[columns], is_attack)
    table[:1500].to_csv(tmp_path / "a.csv", index=False)
    table[1500:].rename(columns=lambda name: f" {name.upper()}").to_csv(tmp_path / "b.csv", index=False)
    expected = own_rates(model.predict(table[columns]), table.rename(columns={"Label": "label"}))
    for flows in (tmp_path, table):
        assert figures(aegislib.audit(model, flows, **QUICK))[:2] == pytest.approx(expected)
    with pytest.raises(InputError, match="outside the model's scores"):
        aegislib.audit(model, table, threshold=50, **QUICK)


@pytest.mark.parametrize(
    "library", [xgboost.XGBClassifier(enable_categorical=True), lightgbm.LGBMClassifier(verbose=-1)]
)
def test_text_columns_become_a_boosters_categories(zeek, library):
    columns, typed = ["proto", *NUMBERS], [each.astype({"proto": "category"}) for each in zeek]
    model = fitted(library.set_params(n_estimators=10), typed, columns)
    expected = own_rates(model.predict(typed[1][columns]), zeek[1])
    for form in (model, getattr(model, "booster_", None) or model.get_booster()):
        assert figures(aegislib.audit(form, zeek[1], **QUICK))[:2] == pytest.approx(expected)
