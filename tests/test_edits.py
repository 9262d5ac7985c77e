import itertools

import numpy as np
import pandas as pd
import pytest
import torch

from aegislib import InputError, read_flows, simulate_flows
from aegislib.attacks.features import trend
from aegislib.attacks.table_search import towards_faces
from aegislib.attacks.threats import Box, Budget, Edits, Schema
from aegislib.data.formats import COUNTS, METERS, TOTALS, column_tables
from aegislib.data.metering import edit_packets, meter_packets
from aegislib.data.simulator import simulate_packets
from aegislib.defence.rows import repaired_rows, schema_of


def as_rows(flows):
    schema = schema_of(flows)
    return schema, repaired_rows(flows, schema)[0]


def some_moves(threat, rows, count, seed=0):
    unit = torch.rand(len(rows), count, threat.dim, generator=torch.Generator().manual_seed(seed))
    aimless = threat.random_moves(rows, count, torch.Generator().manual_seed(seed))
    return torch.where(
        torch.arange(len(rows))[:, None, None] % 2 == 0, threat.decode(rows, towards_faces(threat, unit)), aimless
    )


def awkward_packets(seed):
    """Simulated flows, some cut to one packet and some with no gaps at all."""
    identifiers, packets = simulate_packets(250, seed)
    packets = packets[(packets["flow"] % 10 != 0) | (packets["time"] == 0)]
    packets = packets.assign(time=packets["time"].mask(packets["flow"] % 10 == 1, 0.0))
    return identifiers, packets


@pytest.mark.parametrize(("seed", "factor"), [(0, 1), (1, 1), (2, 10)])
def test_editing_the_row_equals_editing_the_packets(seed, factor):
    identifiers, packets = awkward_packets(seed)
    schema, rows = as_rows(identifiers.join(meter_packets(packets)).assign(meter="cicflowmeter-corrected"))
    threat = Edits(schema).scaled(factor)
    moves = some_moves(threat, rows, 1, seed)
    edited = edit_packets(packets, moves[:, 0].numpy())
    metered = meter_packets(edited).assign(protocol=identifiers["protocol"])
    assert len(schema.feature_names) >= 25
    for name, ours in zip(schema.feature_names, threat.apply(rows, moves)[:, 0].T, strict=True):
        np.testing.assert_allclose(ours, metered[name], rtol=1e-6, atol=1e-4, err_msg=name)
    assert edited["size"].max() <= 1460 and metered["duration"].max() <= 120e6 + 1e-3
    udp = identifiers["protocol"] == 17
    assert metered["bwd_packets"][udp].equals(meter_packets(packets)["bwd_packets"][udp])


def counted(packets, header, protocol):
    """The columns of a meter that counts `header` bytes on each packet."""
    row = meter_packets(packets.assign(size=packets["size"] + header))
    totals = {"packets": row["fwd_packets"] + row["bwd_packets"], "bytes": row["fwd_bytes"] + row["bwd_bytes"]}
    return row.assign(protocol=protocol, **totals)


@pytest.mark.parametrize(("meter", "columns", "header"), [("zeek", COUNTS, 52), ("argus", TOTALS, 66)])
def test_meters_that_count_headers_cover_every_packet_edit(meter, columns, header):
    identifiers, packets = awkward_packets(0)
    packets = packets.assign(size=packets["size"].clip(upper=1448))
    payload_schema, payload_rows = as_rows(
        identifiers.join(meter_packets(packets)).assign(meter="cicflowmeter-corrected")
    )
    moves = some_moves(Edits(payload_schema), payload_rows, 1)
    before = counted(packets, header, identifiers["protocol"])
    moves[:, 0, 0] = moves[:, 0, 0].minimum(torch.tensor(1448 + header - before["fwd_length_max"].to_numpy()))
    after = counted(edit_packets(packets, moves[:, 0].numpy()), header, identifiers["protocol"])

    schema = Schema(METERS[meter], ("protocol", *columns))
    rows, threat = repaired_rows(before, schema)[0], Edits(schema)
    moves[..., 0] *= torch.tensor(before["fwd_packets"].to_numpy())[:, None] if meter == "argus" else 1
    moves[..., 2] += header - schema.meter.header[0]
    moves[..., 4] = (header - schema.meter.ack[0]) * (moves[..., 3] > 0)
    moves[..., 6:] = 0
    assert (moves[:, 0] <= threat.limits(rows)).all()
    torch.testing.assert_close(threat.apply(rows, moves)[:, 0], schema.features(repaired_rows(after, schema)[0]))


@pytest.fixture(params=["cicflowmeter-corrected", "zeek", "argus"])
def schema_and_rows(request, flows):
    if request.param.startswith("cic"):
        return as_rows(flows.head(400))
    schema = Schema(METERS[request.param], ("protocol", *(TOTALS if request.param == "argus" else COUNTS)))
    identifiers, packets = awkward_packets(3)
    return schema, repaired_rows(counted(packets, 54, identifiers["protocol"]), schema)[0]


def test_interval_bounds_hold_for_every_move_in_a_cell(schema_and_rows):
    schema, rows = schema_and_rows
    for threat in (Edits(schema), Edits(schema).scaled(10), Box.around(schema, rows[:100], 0.1)):
        moves = some_moves(threat, rows, 6)
        low, high = threat.bound(rows, *moves.aminmax(dim=1))
        features = threat.apply(rows, moves)
        assert ((low[:, None] <= features) & (features <= high[:, None])).all()
        assert all(torch.equal(end, features[:, 0]) for end in threat.bound(rows, moves[:, 0], moves[:, 0]))


def test_declared_trends_hold_at_any_size(schema_and_rows):
    schema, rows = schema_and_rows
    threat = Edits(schema).scaled(100)
    change = (threat.apply(rows, some_moves(threat, rows, 30)) - schema.features(rows)[:, None]).sign()
    for name, signs in zip(schema.feature_names, change.flatten(0, 1).T, strict=True):
        way = trend(name, schema.meter)
        assert way is None or set(signs.tolist()) <= {0, way}, name
        assert way == 0 or signs.any(), name


def test_the_column_table_tells_the_truth(flows):
    schema, _ = as_rows(flows)
    used = {column.name: column.role for column in column_tables()["cicflowmeter"] if column.role != "left out"}
    assert set(used) == set(schema.feature_names)
    assert all((trend(name, schema.meter) == 0) == (role == "fixed") for name, role in used.items())


def test_the_box_stays_within_its_radius(flows):
    schema, rows = as_rows(flows)
    box = Box.around(schema, rows, 0.1)
    moved = box.apply(rows, some_moves(box, rows, 3))
    shift = (moved - schema.features(rows)[:, None]).abs() / (box.most - box.least).clamp_min(1e-9)
    assert 0.099 < shift.max() <= 0.1 + 1e-6 and (moved >= box.least).all() and (moved <= box.most).all()


@pytest.mark.parametrize("budget", [{"pad": -1}, {"packets": 1.5}, {"delay": float("nan")}, {"pad": 10**9}])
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


def test_a_zero_edit_changes_nothing_on_any_real_row(real_data):
    folders = [real_data / name for name in ("cicids2017-sample", "ctu13-sample", "unsw-nb15")]
    for path in (*folders, *(real_data / "format-examples").iterdir()):
        schema, rows = as_rows(read_flows(path))
        assert torch.equal(Edits(schema).apply(rows, rows.new_zeros(len(rows), 1, 8))[:, 0], schema.features(rows))


def test_recomputed_features_equal_the_corrected_meters_own(real_data):
    flows = read_flows(real_data / "cicids2017-sample")
    schema, rows = as_rows(flows)
    assert len(schema.feature_names) >= 25
    for name, ours in zip(schema.feature_names, schema.features(rows).T, strict=True):
        np.testing.assert_allclose(ours, flows[name], rtol=1e-5, atol=1e-4, err_msg=name)
