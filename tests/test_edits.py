import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from packet_attacker import as_lists, as_rows, as_table, attacked, awkward_packets

from aegislib import InputError, simulate_flows
from aegislib.flows.formats import column_tables
from aegislib.flows.metering import edit_packets, meter_packets
from aegislib.flows.meters import COUNTS, METERS, TOTALS
from aegislib.flows.schema import Schema, schema_of
from aegislib.threats.attack import towards_faces
from aegislib.threats.box import Box
from aegislib.threats.budget import Budget, Clock
from aegislib.threats.edits import Edits

CORRECTED = "cicflowmeter-corrected"


def metered(identifiers, packets):
    return as_rows(identifiers.join(meter_packets(packets)).assign(meter=CORRECTED))


def some_moves(threat, rows, count, seed=0):
    """Half the rows get even draws, and half draws at the limits."""
    unit = torch.rand(len(rows), count, threat.dim, generator=torch.Generator().manual_seed(seed))
    return torch.where(torch.arange(len(rows))[:, None, None] % 2 == 0, towards_faces(threat, unit), unit)


@pytest.mark.parametrize(("seed", "factor"), [(0, 1), (1, 1), (2, 10)])
def test_editing_the_row_equals_editing_the_packets(seed, factor):
    identifiers, packets = awkward_packets(250, seed)
    schema, rows = metered(identifiers, packets)
    threat = Edits(schema).scaled(factor)
    moves = some_moves(threat, rows, 1, seed)
    edited = edit_packets(packets, threat.edit(rows, moves).table())
    after, ours = meter_packets(edited).assign(protocol=identifiers["protocol"]), threat.columns_after(rows, moves)
    assert len(ours) == 17
    for name, column in ours.items():  # a row has whole bytes and microseconds
        np.testing.assert_allclose(
            column[:, 0], after[name], rtol=1e-9, atol=0.01 if "std" in name else 1, err_msg=name
        )
    assert edited["size"].max() <= 1460 + 1e-9 and after["duration"].max() <= 120e6 + 1e-3


@pytest.mark.parametrize("reshape", [1, 1.25])
def test_the_bounds_hold_to_the_microsecond_on_edited_packets(reshape):
    (identifiers, packets), draws = awkward_packets(1500, 4), np.random.default_rng(0)
    pairs = zip(as_lists(packets), identifiers["protocol"], strict=True)
    edited = as_table([attacked(flow, protocol, draws, reshape=reshape) for flow, protocol in pairs])
    (schema, rows), (_, after) = metered(identifiers, packets), metered(identifiers, edited)
    (low, high), x = Edits(schema, Budget(reshape=reshape)).bounds(rows), schema.features(after)
    assert ((low <= x) & (x <= high)).all()


def counted(identifiers, packets, header):
    """The columns of a meter that counts `header` bytes on each packet."""
    row = meter_packets(packets.assign(size=packets["size"] + header))
    totals = {"packets": row["fwd_packets"] + row["bwd_packets"], "bytes": row["fwd_bytes"] + row["bwd_bytes"]}
    protocol = identifiers["protocol"].mask(row.index % 7 == 0, 1).mask(row.index % 11 == 0)
    return row.assign(protocol=protocol, bwd_payload_bytes=row["bwd_bytes"] - header * row["bwd_packets"], **totals)


@pytest.mark.parametrize("name", [name for name, meter in METERS.items() if meter.of_flows])
def test_every_move_is_within_the_bounds_and_no_budget_leaves_a_point(name):
    meter = METERS[name]
    flows = counted(*awkward_packets(400, 3), meter.headers.usual).assign(meter=name)
    schema, rows = as_rows(flows.drop(columns=["packets", "bytes"] * (name != "argus")))
    edits = Edits(schema)
    threats = [*edits.attackers().values(), edits.scaled(10), *edits.each_scaled(0).values()]
    for threat in (*threats, Edits(schema, clock=Clock(1000)), Box.around(schema, rows[:100], 0.1)):
        (low, high), features = threat.bounds(rows), threat.apply(rows, some_moves(threat, rows, 40))
        assert ((low[:, None] <= features) & (features <= high[:, None])).all(), threat
    assert all(torch.equal(end, schema.features(rows)) for end in edits.scaled(0).bounds(rows))


def one_flow(meter, budget=None, clock=None, **columns):
    """Its threat, and its row."""
    schema = Schema(METERS[meter], tuple(columns))
    return Edits(schema, budget or Budget(reshape=1), clock or Clock()), torch.tensor([[*columns.values()]]).double()


def after(threat, row, **move):
    return {name: float(v) for name, v in threat.columns_after(row, torch.tensor([[threat.move(**move)]])).items()}


def counts(protocol, *values):
    return {"protocol": protocol} | dict(zip(COUNTS, values, strict=True))


def test_receivers_react_as_real_ones_do():
    ping = one_flow("zeek", **counts(1, 4e6, 5, 5, 420, 420))
    assert after(*ping, pad=1)["bwd_bytes"] == 420 + 5 * 250
    assert after(*ping, packets=1, size=1, answers=1)["bwd_bytes"] == 420 + 10 * 278
    assert after(*one_flow("zeek", **counts(17, 4e4, 1, 1, 76, 90)), packets=1, answers=1)["bwd_bytes"] == 11 * 90
    threat, silent = one_flow("zeek", Budget(), **counts(17, 0, 1, 0, 76, 0))
    assert threat.bounds(silent)[1][0, threat.schema.feature_names.index("bwd_packets")] == 0
    twice = one_flow("unsw-nb15", **counts(6, 1e6, 10, 8, 800, 400))
    assert after(*twice, packets=1)["fwd_packets"] == 30 and after(*twice, packets=0.1)["fwd_packets"] == 12
    zeek = one_flow("zeek", **counts(6, 1e6, 5, 5, 400, 400), bwd_payload_bytes=100)
    assert after(*zeek, packets=1, claimed=1)["bwd_payload_bytes"] > 1e9


def test_resets_payload_and_room_follow_the_meter(flows):
    row = flows[(flows["protocol"] == 6) & (flows["fwd_packets"] > 2)].iloc[0][list(schema_of(flows).columns)].to_dict()
    closed = {"packets": 1, "answers": 1, "resets": 1}
    assert after(*one_flow(CORRECTED, **row), **closed)["bwd_rst_flags"] == row["bwd_rst_flags"] + 10
    assert after(*one_flow("cicflowmeter-original", **row), **closed)["bwd_rst_flags"] == row["bwd_rst_flags"]
    assert (
        after(*one_flow(CORRECTED, **row | {"protocol": 1}), pad=1, packets=1, size=1)["fwd_bytes"] == row["fwd_bytes"]
    )
    for largest, room in ((1400, 60), (2920, 250)):
        assert (
            after(*one_flow(CORRECTED, **row | {"fwd_length_max": largest}), pad=1)["fwd_length_max"] == largest + room
        )


def test_the_search_delays_no_flow_past_its_meters_timeout():
    def seconds(meter, clock=None, **columns):
        return after(*one_flow(meter, Budget(delay=1000, reshape=1), clock, **columns), delay=1)["duration"] / 1e6

    argus = {"protocol": 6} | dict(zip(TOTALS, (1e6, 4, 200, 400), strict=True))
    assert (seconds("argus", **argus), seconds("argus", Clock(1, 600e6), **argus)) == (5, 600)
    assert seconds("zeek", **counts(6, 3e6, 3, 0, 180, 0)) == 5
    assert [seconds("zeek", **counts(protocol, 1e6, 2, 1, 180, 60)) for protocol in (6, 17, 1)] == [600, 20, 120]
    assert [seconds("netflow", **counts(6, 1e6, n, 1, 400, 60)) for n in (2, 9)] == [60, 120]


def test_a_lone_gap_has_no_spread_however_it_is_lengthened(flows):
    """Rounding would leave a trace, which differs between devices and which a tree could split on."""
    schema, rows = as_rows(flows[flows["fwd_packets"] + flows["bwd_packets"] == 2])
    threat = Edits(schema)
    moves = torch.tensor([threat.move(delay=share, jitter=0.37) for share in np.linspace(0, 1, 50)])
    assert len(rows) > 20 and not threat.columns_after(rows, moves[None])["iat_std"].any()


def test_reshaping_shrinks_payload_and_never_headers():
    threat, row = one_flow("zeek", Budget(), **counts(6, 8e6, 4, 4, 160 + 500, 160))
    least = after(threat, row, send_less=1, smaller_reply=1, speed=1)
    assert [least[name] for name in COUNTS] == [4e6, 4, 4, 160 + 400, 160]


def test_a_split_flow_shares_out_its_packets_bytes_and_time():
    threat, row = one_flow("zeek", **counts(6, 8e6, 8, 4, 800, 4000))
    assert threat.splits(row)[4][0, :6].tolist() == [6, 2e6, 2, 1, 200, 1000]
    threat, row = one_flow("zeek", **counts(6, 50, 1, 1, 60, 40))
    assert torch.equal(threat.splits(row)[4], threat.schema.features(row))


def test_the_column_table_tells_the_truth(flows):
    schema, rows = as_rows(flows)
    used = {column.name: column.role for column in column_tables()["cicflowmeter"] if column.role != "left out"}
    moves = dict(zip(schema.feature_names, torch.ne(*Edits(schema).bounds(rows)).any(0).tolist(), strict=True))
    assert moves == {name: role != "fixed" for name, role in used.items()}


def test_the_box_stays_within_its_radius(flows):
    schema, rows = as_rows(flows)
    box = Box.around(schema, rows, 0.1)
    moved = box.apply(rows, some_moves(box, rows, 3))
    shift = (moved - schema.features(rows)[:, None]).abs() / (box.most - box.least).clamp_min(1e-9)
    assert 0.099 < shift.max() <= 0.1 + 1e-6 and (moved >= box.least).all() and (moved <= box.most).all()


@pytest.mark.parametrize(
    "budget", [{"pad": -1}, {"packets": 1.5}, {"delay": float("nan")}, {"pad": 10**9}, {"reshape": 0.8}]
)
def test_bad_budgets_are_refused(budget):
    with pytest.raises(InputError, match=next(iter(budget))):
        Budget(**budget)


def test_the_simulator_is_seeded_and_its_classes_overlap(flows):
    pd.testing.assert_frame_equal(simulate_flows(200, 1), simulate_flows(200, 1))
    assert not simulate_flows(200, 1).equals(simulate_flows(200, 2))
    assert flows["timestamp"].is_monotonic_increasing and flows["label"].nunique() == 7
    benign = flows[flows["label"] == "BENIGN"]
    for (_, family), column in itertools.product(flows.groupby("label"), ("duration", "fwd_bytes", "bwd_bytes")):
        assert family[column].between(benign[column].min(), benign[column].max()).mean() > 0.5
