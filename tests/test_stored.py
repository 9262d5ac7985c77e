"""What users stored with a release still opens, and gives the answers that the release gave.

Commit e11a7a2 wrote everything under `stored/format-1`, from simulated flows. Never regenerate those files.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import aegislib
from aegislib.cli import main

STORED = Path(__file__).parent / "stored"
KINDS = ["flow", "zeek", "argus", "box", "table", "windows", "own"]


class ShortFlows:
    """An estimator that needs no fitting, on a bare array of `flow_features`."""

    classes_ = ("benign", "attack")

    def predict_proba(self, x):
        assert x.shape[1] == 33
        attack = 1 / (1 + np.log1p(x[:, 1]) / 10 + np.log1p(x[:, -1]) / 10)
        return np.stack([1 - attack, attack], 1)


class FewBytes(torch.nn.Module):
    def forward(self, x):
        return 3 - x[:, 4].log1p() / 2


MODELS = {"short": ShortFlows(), "few": FewBytes()}


def opened(kind, folder=None):
    return aegislib.load_policy(folder or STORED / "format-1" / kind, models=MODELS if kind == "own" else None)


def assert_same_answers(policy, kind):
    folder = STORED / "format-1" / kind
    expected, scored = pd.read_csv(folder / "answers.csv"), policy.score(folder / "flows.csv")
    np.testing.assert_allclose(scored["score"], expected["score"], rtol=1e-5, atol=1e-12)
    assert scored["alert"].tolist() == expected["alert"].tolist() and 0 < expected["alert"].mean() < 1


@pytest.mark.parametrize("kind", KINDS)
def test_a_policy_of_format_1_opens_whole_and_survives_being_saved_again(kind, tmp_path):
    policy = opened(kind)
    assert_same_answers(policy, kind)
    assert policy.metrics == json.loads((STORED / "format-1" / kind / "metrics.json").read_text())
    policy.save(tmp_path)
    again = opened(kind, tmp_path)
    assert_same_answers(again, kind)
    assert (again.metrics, again.threshold, again.max_fpr) == (policy.metrics, policy.threshold, policy.max_fpr)


@pytest.mark.parametrize("kind", ["flow", "zeek", "argus", "box", "table", "own"])
def test_a_policy_of_format_1_is_attacked_as_it_was_tuned(kind):
    policy, folder = opened(kind), STORED / "format-1" / kind
    figures = aegislib.evaluate(policy, folder / "flows.csv", queries=32)
    assert ("a box of 0.02" if kind in ("box", "table") else "100 bytes a packet, 10 packets") in figures["threat"]
    assert figures["certified_recall"] <= figures["worst_case_recall"] <= figures["clean_recall"] > 0


def test_a_folder_of_format_1_can_be_calibrated_and_keeps_its_figures(as_written, tmp_path):
    folder = shutil.copytree(STORED / "format-1/flow", tmp_path / "policy")
    before = json.loads((folder / "metrics.json").read_text())
    as_written.to_csv(tmp_path / "flows.csv", index=False)
    assert main(["calibrate", str(folder), str(tmp_path / "flows.csv"), "--max-fpr", "0.2"]) == 0
    after = json.loads((folder / "metrics.json").read_text())
    assert after.pop("recalibration")["threshold"] == opened("flow", folder).threshold < before["threshold"]
    assert after == before
    assert f"{100 * before['worst_case_recall']:.1f}%" in (folder / "report.html").read_text(encoding="utf-8")


def test_every_kind_of_member_of_format_1_gives_its_scores():
    flows = pd.read_csv(STORED / "format-1-flows.csv")
    scored = aegislib.load_policy(STORED / "format-1.safetensors").score(flows)
    np.testing.assert_allclose(scored["score"], flows["expected score"], atol=1e-6)
    assert scored["alert"].tolist() == flows["expected alert"].tolist()


def test_a_classifier_of_format_1_gives_its_logits():
    model = aegislib.load_classifier(STORED / "format-1-classifier.safetensors")
    expected = [
        -0.133102,
        -0.048705,
        -0.116001,
        -0.609833,
        -0.082062,
        -0.517096,
        -0.436717,
        -1.015215,
        -0.636688,
        -0.665771,
    ]
    assert model(torch.linspace(0, 1, 784).view(1, 1, 28, 28))[0].tolist() == pytest.approx(expected, abs=1e-5)
