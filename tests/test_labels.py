"""Labels are never guessed silently: each is read rightly and printed, or the command refuses."""

import json

import pandas as pd
import pytest
from sklearn.ensemble import RandomForestClassifier

import aegislib
from aegislib import InputError
from aegislib.cli import main
from aegislib.flows.labels import families
from aegislib.policy.task import prepare


def labelled(labels, meter="zeek", **columns):
    return pd.DataFrame({"label": labels, "meter": meter, "source": "capture.csv", **columns})


def read(table, **options):
    return families(table, **options).fillna("-").tolist()


@pytest.mark.parametrize(
    ("labels", "options", "expected"),
    [
        (["Normal", "abnormal", "DDoS", "ddos", "", "test run"], {"ignore": "test"}, "benign,abnormal,DDoS,DDoS,-,-"),
        (["Normal", "abnormal", "DoS x"], {"benign": "normal|dos"}, "benign,abnormal,benign"),
        (["Benign Traffic", "legitimate", "Non-Malicious", "Malicious"], {}, "benign,benign,benign,Malicious"),
        (["benign", "-", "?", "N/A", "Unknown", "No Label", "NeedManualLabel", "Background"], {}, "benign" + ",-" * 7),
        (["-", "DoS"], {"benign": "-"}, "benign,DoS"),
        (["benign", "Brute-force attempted", "DoS - Attempted"], {}, "benign,Brute-force attempted,DoS - Attempted"),
        (["benign", "non-benign", "Background scan"], {}, "benign,non-benign,Background scan"),
        (
            ["legitimate", "non-legitimate", "Not legitimate"],
            {"benign": "legitimate"},
            "benign,non-legitimate,Not legitimate",
        ),
        (["1", "-1", "1.5"], {"benign": "1"}, "benign,-1,1.5"),
        (["0", "1", "2"], {"benign": "2"}, "0,1,benign"),
        (["0", "1", "?"], {}, "benign,1,-"),
    ],
)
def test_labels_as_people_write_them(labels, options, expected):
    assert read(labelled(labels), **options) == expected.split(",")


def test_labels_as_datasets_write_them():
    argus = labelled(["flow=From-Normal-V42", "flow=From-Botnet-V42-UDP", "flow=To-Background-CVUT"], "argus")
    assert read(argus) == ["benign", "capture", "-"]
    assert read(labelled(["0", "1"], family=["Normal", "Worms"])) == ["benign", "Worms"]
    attempts = labelled(["DoS - Attempted", "DoS", "BENIGN"], "cicflowmeter-corrected")
    assert read(attempts.assign(attempted_category=[0, -1, -1])) == ["benign", "DoS", "benign"]
    assert read(attempts) == ["DoS - Attempted", "DoS", "benign"]
    with pytest.raises(aegislib.InputError, match="'Background' may be benign or an attack"):
        read(labelled(["Background", "DoS", "BENIGN"], "cicflowmeter-corrected"))
    resaved = labelled(["Malicious C&C", "Malicious", "Benign"], family=["", "C&C", "-"])
    assert read(resaved) == ["C&C", "C&C", "benign"]
    by_file = pd.DataFrame({"meter": "zeek", "source": ["benign_monday.csv.gz", "non-benign.csv", "a/not_benign.csv"]})
    assert read(by_file) == ["benign", "non-benign", "not_benign"]


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (["0", "1", "2"], {}, "say which is benign"),
        (["fine", "DoS"], {}, "no label looks benign"),
        (["fine", "DoS"], {"known_attacks": ["DoS"]}, "any of 'fine' is benign"),
        (["benign", "Benign-Microsoft", "DoS"], {}, "'Benign-Microsoft' may be benign"),
        (["benign", "DoS"], {"benign": "harmless"}, "no label matches 'harmless'"),
        (["benign", "DoS"], {"benign": "*"}, "not a regular expression"),
    ],
)
def test_labels_in_doubt_are_refused(labels, options, message):
    with pytest.raises(InputError, match=message):
        families(labelled(labels), **options)


@pytest.fixture
def folder(as_written, tmp_path):
    """One file a class, with no label column."""
    (tmp_path / "classes").mkdir()
    for name, label in {"benign": "BENIGN", "ddos": "Flood"}.items():
        as_written[as_written["Label"] == label].drop(columns="Label").to_csv(
            tmp_path / f"classes/{name}.csv", index=False
        )
    return tmp_path / "classes"


def test_calibrate_never_takes_attacks_as_benign(policy, as_written, folder):
    right = aegislib.calibrate(policy, folder / "benign.csv").threshold
    assert aegislib.calibrate(policy, folder).threshold == right
    assert aegislib.calibrate(policy, benign_files=folder).threshold > right
    for column in ("Class", "attack_type", "is_malicious", "Flow label"):
        renamed = as_written.rename(columns={"Label": column})
        with pytest.raises(InputError, match=f"'{column}' may hold labels"):
            aegislib.calibrate(policy, renamed)
        assert aegislib.calibrate(policy, renamed, label=column).threshold == right
    placeholders = as_written.query("Label == 'BENIGN'").assign(Label="NeedManualLabel")
    assert aegislib.calibrate(policy, placeholders).threshold == right


def test_calibrate_says_what_it_took_and_what_that_costs_and_keeps_the_earlier_policy(
    policy, saved, folder, flows, capsys
):
    earlier = (saved / "policy.safetensors").read_bytes()
    assert main(["calibrate", str(saved), "--max-fpr", "0.002", str(folder)]) == 0
    printed, new = capsys.readouterr().out, aegislib.load_policy(saved)
    assert f"Taken as benign: 'benign.csv' ({(flows['label'] == 'BENIGN').sum():,})" in printed and "ddos" in printed
    assert (saved / "earlier-policy.safetensors").read_bytes() == earlier
    test = flows.iloc[prepare(flows).test.attacks.about["row"] - 1]
    assert new.metrics["recalibration"]["clean_recall"] == pytest.approx(new.score(test)["alert"].mean(), abs=0.011)


def test_a_sites_own_logs_sit_beside_labelled_captures(as_written, folder, tmp_path, capsys):
    as_written.query("Label == 'Beacon'").assign(Label="Malicious").to_csv(
        capture := tmp_path / "capture.csv", index=False
    )
    out, site, ddos = (str(path) for path in (tmp_path / "out", folder / "benign.csv", folder / "ddos.csv"))
    assert main(["tune", str(capture), site, "--out", out]) == 2 and "--benign-files" in capsys.readouterr().err
    given = ["--benign-files", site, "--attack-files", ddos, "--queries", "8"]
    assert main(["tune", str(capture), str(folder), "--out", out, *given]) == 0
    counts = as_written["Label"].value_counts()
    assert json.loads((tmp_path / "out/metrics.json").read_text())["labels"] == {
        "benign": {"benign.csv": counts["BENIGN"]},
        "attack": {"ddos": counts["Flood"], "Malicious": counts["Beacon"]},
        "unlabelled": {},
    }
    assert (
        main(["evaluate", out, *given]) == 0
        and f"Taken as attacks: 'ddos' ({counts['Flood']})\n" in capsys.readouterr().out
    )
    with pytest.raises(InputError, match="both the benign and the attack files"):
        aegislib.tune(benign_files=folder, attack_files=ddos)


@pytest.mark.parametrize(("word", "benign"), [("legit", None), ("ok", "ok")])
def test_a_users_model_is_not_read_the_wrong_way_round(flows, word, benign):
    earlier, later = (
        each.assign(label=each["label"].map({"BENIGN": word}).fillna("attack")) for each in (flows[::2], flows[1::2])
    )
    forest = RandomForestClassifier(60, random_state=0).fit(aegislib.flow_features(earlier), earlier["label"])
    assert aegislib.tune(later, models=forest, benign=benign, queries=1, thorough=False).metrics["clean_recall"] > 0.7


def test_a_model_of_other_columns_is_said_not_to_separate_the_classes(flows):
    features = aegislib.flow_features(flows).to_numpy()
    forest = RandomForestClassifier(10, random_state=0).fit(-1 - features, flows["label"])
    verdict = aegislib.tune(flows, models=forest, queries=1, thorough=False).metrics["verdict"]
    assert verdict["no_better_than_chance"] and "cannot be told from chance" in verdict["reasons"][0]


def test_attacks_that_hide_among_unlabelled_files_stop_calibrate(policy, as_written, tmp_path):
    unlabelled, is_benign = as_written.drop(columns="Label"), as_written["Label"] == "BENIGN"
    unlabelled[is_benign].to_csv(tmp_path / "monday.csv", index=False)
    for name, message in (("ddos.csv", "says attack"), ("tuesday.csv", "may hold attacks")):
        unlabelled[~is_benign].to_csv(tmp_path / name, index=False)
        with pytest.raises(InputError, match=message):
            aegislib.calibrate(policy, [tmp_path / "monday.csv", tmp_path / name])
    insisted = aegislib.calibrate(policy, benign_files=[tmp_path / "monday.csv", tmp_path / "tuesday.csv"])
    assert insisted.threshold > policy.threshold


def test_file_names_never_overrule_labels_that_a_file_holds(as_written, tmp_path):
    unlabelled, is_benign = as_written.drop(columns="Label"), as_written["Label"] == "BENIGN"
    files = {"benign": unlabelled[is_benign], "normal_and_ddos": unlabelled, "all": as_written}
    files |= {"classes": as_written.rename(columns={"Label": "Class"}), "copied": unlabelled[:200]}
    files |= {"ddos": as_written[~is_benign].assign(Label="DDoS")}
    for name, table in files.items():
        table.to_csv(tmp_path / f"{name}.csv", index=False)
    for other, message in (("classes", "'Class' may hold labels"), ("normal_and_ddos", "both benign and attack")):
        with pytest.raises(InputError, match=message):
            prepare([tmp_path / "benign.csv", tmp_path / f"{other}.csv"])
    labels = prepare(tmp_path / "all.csv", attack_files=tmp_path / "copied.csv").labels
    assert labels["benign"] == {"BENIGN": is_benign.sum()} and labels["attack"]["copied"] == 200
    labels = prepare(tmp_path / "ddos.csv", benign_files=tmp_path / "benign.csv").labels
    assert labels["attack"] == {"DDoS": (~is_benign).sum()}


def test_words_that_may_mean_benign_are_never_taken_for_attacks():
    for word in ("clean", "None", "False Positive"):
        with pytest.raises(InputError, match="may be benign or an attack"):
            read(labelled(["benign", word, "DoS"]))
    with pytest.raises(InputError, match="leaves out 'benign'"):
        read(labelled(["benign", "clean", "DoS"]), benign="clean")
    assert read(labelled(["safe", "un-safe", "TBD", "#N/A"]), benign="safe") == ["benign", "un-safe", "-", "-"]
