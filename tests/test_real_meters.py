"""Our bounds against meters that we did not write: NFStream here and now, and others' recorded output."""

import ipaddress
import json

import numpy as np
import pandas as pd
import pytest
import torch
from nfstream import NFStreamer
from packet_attacker import ICMP, UDP, as_lists, as_rows, attacked, awkward_packets, write_pcap

import aegislib
from aegislib.threats.budget import Budget
from aegislib.threats.edits import Edits

ACCOUNTING = {"mapped-frame": 0, "argus": 0, "netflow": 1, "cicflowmeter-corrected": 3}
NFSTREAM = {"protocol": "protocol", "packets": "bidirectional_packets", "bytes": "bidirectional_bytes"}
for ours, theirs in (("fwd", "src2dst"), ("bwd", "dst2src")):
    NFSTREAM |= {f"{ours}_{name}": f"{theirs}_{name}" for name in ("packets", "bytes")}
    NFSTREAM |= {
        f"{ours}_length_{a}": f"{theirs}_{b}_ps" for a, b in (("min", "min"), ("max", "max"), ("std", "stddev"))
    }
    NFSTREAM |= {f"{ours}_{flag}_flags": f"{theirs}_{flag}_packets" for flag in ("psh", "rst")}
MILLISECONDS = {"duration": "duration_ms", "iat_max": "max_piat_ms", "iat_std": "stddev_piat_ms"}


def through_nfstream(path, flows, protocols, meter):
    """A row for each flow, in the columns of `meter`, counted at its layer."""
    write_pcap(path, flows, protocols)
    options = {"statistical_analysis": True, "n_dissections": 0, "n_meters": 1, "idle_timeout": 1000}
    read = NFStreamer(str(path), accounting_mode=ACCOUNTING[meter], **options).to_pandas()
    read = read.set_index(read["src_ip"].map(lambda address: int(ipaddress.ip_address(address)) % 2**16)).sort_index()
    assert len(read) == len(flows)
    table = pd.DataFrame({ours: read[theirs] for ours, theirs in NFSTREAM.items()})
    table = table.assign(**{ours: 1e3 * read[f"bidirectional_{theirs}"] for ours, theirs in MILLISECONDS.items()})
    return table.drop(columns=["packets", "bytes"] * (meter != "argus")).assign(meter=meter)


def outside(threat, before, after):
    """The features, by row, that lie outside the bounds."""
    (low, high), x = threat.bounds(before), threat.schema.features(after)
    names = threat.schema.feature_names
    return [(int(row), names[k]) for row, k in ((x < low) | (x > high)).nonzero()]


@pytest.mark.parametrize("meter", ACCOUNTING)
@pytest.mark.parametrize(("seed", "reshape"), [(0, 1), (1, 1.25), (2, 2)])
def test_edited_packets_metered_by_nfstream_stay_within_the_bounds(tmp_path, meter, seed, reshape):
    identifiers, packets = awkward_packets(500, seed)
    flows, draws = as_lists(packets), np.random.default_rng(seed)
    protocols = [ICMP if p == UDP and k % 3 == 0 else int(p) for k, p in enumerate(identifiers["protocol"])]
    edited = [attacked(flow, protocol, draws, reshape=reshape) for flow, protocol in zip(flows, protocols, strict=True)]
    schema, before = as_rows(through_nfstream(tmp_path / "before.pcap", flows, protocols, meter))
    _, after = as_rows(through_nfstream(tmp_path / "after.pcap", edited, protocols, meter))
    threat = Edits.around(schema, before, Budget(reshape=reshape))
    assert threat.clock.tick == 1000 and outside(threat, before, after) == []
    # The check can fail: with any part of the budget cut down, it does.
    assert all(outside(smaller, before, after) for smaller in threat.each_scaled(0.3).values())


RECORDED = {
    "cicflowmeter-corrected": {},
    "cicflowmeter-original": {},
    "argus-3600s": {},
    "argus-default": {},
    "nfstream": {
        "columns": "duration=dur:ms,fwd_packets=ipkt,bwd_packets=opkt,fwd_bytes=ibyt,"
        "bwd_bytes=obyt,protocol=pr,counts=ip"
    },
}


@pytest.mark.parametrize("name", RECORDED)
def test_every_recorded_edit_is_within_the_bounds_or_is_a_split(real_data, name):
    folder = real_data.parent / "meters/edits"
    if not folder.is_dir():
        pytest.skip("the meters' recorded output is not beside AEGIS_DATA")
    flows, edits = (
        aegislib.read_flows(folder / f"{name}.csv", **RECORDED[name]),
        json.loads((folder / "edits.json").read_text()),
    )
    schema, rows = as_rows(flows)
    cases, checked = flows.groupby("case").indices, 0
    for case, edit in ((case, edit) for case, edit in edits.items() if case in cases):
        base = cases.get(case.partition("-")[0] + "-base", [])
        # At its default, Argus cuts the 27 s flow every 5 s, so that one is split before any edit.
        if len(cases[case]) > len(base) or (name, case[:4]) == ("argus-default", "ftp6"):
            continue
        # Each is held to its own size, which is a stricter test than the default budget.
        tight = Budget(
            max(edit.get("pad", 0), edit.get("size", 0)), edit.get("packets", 0), edit.get("delay", 0) / 1e6, 1
        )
        budgets = [Budget(), Budget(reshape=1)] + [tight] * (len(base) == 1)
        for budget in budgets:
            assert outside(Edits.around(schema, rows, budget), rows[base], rows[cases[case]]) == [], (case, budget)
        checked += 1
    assert checked >= 20


def test_recomputed_features_equal_the_corrected_meters_own(real_data):
    flows = aegislib.read_flows(real_data / "cicids2017-sample")
    schema, rows = as_rows(flows)
    assert len(schema.feature_names) >= 25
    for name, ours in zip(schema.feature_names, schema.features(rows).T, strict=True):
        np.testing.assert_allclose(ours, flows[name], rtol=1e-5, atol=1e-4, err_msg=name)


def real_files(real_data):
    names = (
        "cicids2017-sample",
        "ctu13-sample",
        "unsw-nb15",
        "nf-unsw-sample",
        "nf-botiot-sample",
        "iot23-sample",
        "zeek-days",
    )
    return [*(real_data / name for name in names), *(real_data / "format-examples").iterdir()]


def test_on_real_rows_no_move_changes_nothing_and_every_move_is_within_the_bounds(real_data):
    for path in real_files(real_data):
        schema, rows = as_rows(aegislib.read_flows(path))
        threat, rows = Edits.around(schema, rows, Budget()), rows.unique(dim=0)
        assert torch.equal(threat.apply(rows, rows.new_zeros(1, 1, threat.dim))[:, 0], schema.features(rows)), path
        for attacker in (*threat.attackers().values(), threat.scaled(10)):
            moves = (3 * torch.rand(len(rows), 3, attacker.dim, generator=torch.Generator().manual_seed(0)) - 1).clamp(
                0, 1
            )
            (low, high), x = attacker.bounds(rows), attacker.apply(rows, moves)
            assert ((low[:, None] <= x) & (x <= high[:, None])).all(), (path, attacker)
