"""We replace only what we wrote, keep its permissions, and write a folder's files all or none."""

import os
from dataclasses import replace

import pytest

import aegislib
from aegislib.cli import main
from aegislib.policy.report import save_with_report


@pytest.fixture
def today(as_written, tmp_path):
    as_written.to_csv(tmp_path / "today.csv", index=False)
    return tmp_path / "today.csv"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_no_command_replaces_a_file_that_it_did_not_write(saved, today, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs/report.html").write_text("<title>Quarterly report</title>")
    before = contents(tmp_path)
    targets = (
        "~/today.csv",
        today,
        saved / "policy.safetensors",
        saved / "metrics.json",
        "~/theirs/report.html",
        tmp_path,
    )
    for out in (*targets, today / "below.csv"):
        for command in ("score", "evaluate"):
            assert main([command, "~/policy", "~/today.csv", f"--out={out}"]) == 2
    for out in ("~/theirs", today):
        assert main(["tune", str(today), f"--out={out}"]) == 2
    assert contents(tmp_path) == before and len(capsys.readouterr().err.splitlines()) == 16


def test_our_own_files_are_replaced_and_keep_their_permissions(policy, saved, today, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for command, out in (("score", "alerts.csv"), ("evaluate", "figures.json")):
        arguments = [command, str(saved), str(today), f"--out=~/{out}", *["--queries", "1"] * (command == "evaluate")]
        assert main(arguments) == 0
        (tmp_path / out).chmod(0o640)
        assert main(arguments) == 0 and (tmp_path / out).stat().st_mode & 0o777 == 0o640
    policy.save("~/copy")
    assert aegislib.load_policy("~/copy").threshold == aegislib.load_policy(tmp_path / "copy").threshold


@pytest.mark.parametrize("locked", ["", "report.html"])
def test_a_read_only_place_is_refused_before_any_flow_is_read(saved, capsys, locked):
    (saved / locked).chmod(0o555)
    for arguments in (["tune", "no such file", "--out", str(saved)], ["calibrate", str(saved), "no such file"]):
        assert main(arguments) == 2 and "read-only" in capsys.readouterr().err
    (saved / locked).chmod(0o755)


@pytest.mark.parametrize("succeeding", [0, 1, 2])
def test_a_full_disk_leaves_the_folder_as_it_was(policy, saved, monkeypatch, succeeding):
    before, calls = contents(saved), []

    def sync(descriptor):
        calls.append(descriptor)
        if len(calls) > succeeding:
            raise OSError("disk full")

    monkeypatch.setattr("os.fsync", sync)
    with pytest.raises(OSError, match="disk full"):
        save_with_report(replace(policy, max_fpr=0.3, metrics=policy.metrics | {"seed": 9}), saved)
    assert contents(saved) == before


def test_a_file_name_that_is_not_utf_8_is_scored(saved, today, tmp_path):
    path = today.rename(tmp_path / os.fsdecode(b"caf\xe9.csv"))
    assert main(["score", str(saved), str(path), "--out", str(tmp_path / "alerts.csv")]) == 0
    assert "caf\\xe9.csv" in (tmp_path / "alerts.csv").read_text()
