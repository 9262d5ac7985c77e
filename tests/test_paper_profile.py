"""The `paper` profile, on tiny files that are laid out like the two full datasets, and at the quick profile's sizes."""

import zipfile

import matplotlib.pyplot as plt
import nbformat
import numpy as np
import pandas as pd
import pytest

from aegislib import catalog
from aegislib.files import file_digest
from aegislib.study import profiles
from aegislib.study.contests import arena, family_names, replay
from aegislib.study.notebooks import notebook_paths
from aegislib.study.run import Run

BRIEFLY = {name: {"epochs": 1} for name in ("best", "certified", "madry", "noise", "standard")}
BEHAVIOURS = {
    "Scan": "UDP-DNS",
    "Flood": "ICMP",
    "Beacon": "TCP-CC6-Plain-HTTP-Encrypted-Data",
    "Brute force": "TCP-Attempt-SPAM",
    "Web exploit": "TCP-Established-HTTP-Binary-Download-9",
    "Exfiltration": "TCP-Established-HTTP-Ad-63",
}


def write_cicids(path, flows):
    """An archive of five days. Some flows are attempts, which the corrected release counts as benign."""
    label = flows["label"].replace({"Brute force": "FTP-Patator", "Web exploit": "Web Attack - XSS"})
    label, attempted = label.replace({"Exfiltration": "Infiltration"}), (label == "Flood") & (flows.index % 9 == 0)
    flows = flows.assign(label=label.mask(attempted, "Flood - Attempted"), **{"Attempted Category": attempted - 1})
    with zipfile.ZipFile(path, "w") as archive:
        for k, day in enumerate(("monday", "tuesday", "wednesday", "thursday", "friday")):
            archive.writestr(f"{day}.csv", flows[flows.index * 5 // len(flows) == k].to_csv(index=False))


def write_scenario(path, flows, scenario):
    """Labels name the scenario and what the bot did, and some flows are background, which is unlabelled."""
    label = flows["label"].map(BEHAVIOURS).radd(f"flow=From-Botnet-V{41 + scenario}-")
    label = label.fillna(f"flow=From-Normal-V{41 + scenario}-Stribrek").mask(flows.index % 7 == 0, "flow=Background")
    packets = flows["fwd_packets"] + flows["bwd_packets"]
    columns = {
        "StartTime": flows["timestamp"].dt.strftime("%Y/%m/%d %H:%M:%S.%f"),
        "Dur": flows["duration"] / 1e6,
        "Proto": np.where(flows["protocol"] == 6, "tcp", "udp"),
        **{"SrcAddr": flows["src_ip"], "Sport": flows["src_port"].astype(int), "Dir": "   ->"},
        **{"DstAddr": flows["dst_ip"], "Dport": flows["dst_port"].astype(int), "State": "CON", "sTos": 0, "dTos": 0},
        "TotPkts": packets.astype(int),
        "TotBytes": (flows["fwd_bytes"] + flows["bwd_bytes"] + 60 * packets).astype(int),
        "SrcBytes": (flows["fwd_bytes"] + 60 * flows["fwd_packets"]).astype(int),
        "Label": label,
    }
    pd.DataFrame(columns).to_csv(path, index=False, float_format="%.6f")


@pytest.fixture
def tiny_datasets(flows, as_written, tmp_path, monkeypatch):
    files = [entry.file for name in catalog.LARGE for entry in catalog.entries(name)]
    for name in catalog.LARGE:
        (tmp_path / name).mkdir()
    write_cicids(tmp_path / files[0], as_written.rename(columns={"Label": "label"}))
    for k, file in enumerate(files[1:]):
        write_scenario(tmp_path / file, flows[flows.index * 13 // len(flows) == k], k + 1)
    lines = [f"{file}\tsha256:{file_digest(tmp_path / file)}\t\n" for file in files]
    (tmp_path / "manifest.tsv").write_text("file\tchecksum\turl\n" + "".join(lines))
    monkeypatch.setattr(catalog, "MANIFEST", tmp_path / "manifest.tsv")
    monkeypatch.setenv("AEGIS_DATA", str(tmp_path))
    monkeypatch.setenv("AEGIS_PROGRESS", "0")
    yield
    profiles.load_flows.cache_clear()
    replay.cache_clear()


def test_the_full_ctu13_has_a_family_for_each_behaviour_at_several_stages(tiny_datasets):
    assert len(family_names("ctu13")) == len(BEHAVIOURS) and len(arena("ctu13", 0)["stages"].unique()) == 4


def test_every_notebook_that_reads_flows_runs_on_the_full_datasets(tiny_datasets, tmp_path, monkeypatch):
    """The profile's other datasets, and its digits, are the standard profile's own."""
    monkeypatch.setitem(profiles.PROFILES, "paper", profiles.Profile("mnist-5k", catalog.LARGE))
    monkeypatch.setattr(Run, "choose", lambda self, quick, *others: quick)
    monkeypatch.setattr("aegislib.study.game_sizes.game_budget", lambda run: 100)
    monkeypatch.setattr("aegislib.study.digit_sizes.training_settings", lambda run: BRIEFLY)
    plt.switch_backend("agg")
    for path in notebook_paths("1,2,11,20,21,22,23,24,25,30,31,32"):
        names = {"__name__": "__main__"}
        for cell in nbformat.read(path, 4).cells:
            exec(cell.source if cell.cell_type == "code" else "", names)
            if "parameters" in cell.metadata.get("tags", ()):
                names |= {"profile": "paper", "mode": "compute", "out": tmp_path / "run", "jobs": 1}
        plt.close("all")
    for name, column in (("11_flows", "dataset"), ("20_contests", "data"), ("31_games", "dataset")):
        assert set(pd.read_csv(tmp_path / f"run/results/{name}.csv")[column]) == set(catalog.LARGE)
    assert pd.read_csv(tmp_path / "run/results/20_contests.csv")["detection"].mean() > 50
