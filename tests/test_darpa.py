import gzip
import io
import json
from compression import zstd

import fastavro
import pandas as pd
import pytest

from aegislib import InputError
from aegislib.flows import darpa
from aegislib.flows.darpa import EVENT, read_e3
from aegislib.game.records import Replay

DURING = pd.Timestamp("2018-04-06 15:30", tz="UTC").value
UUID = "com.bbn.tc.schema.avro.cdm18.UUID"


def event(time, kind="EVENT_WRITE", subject="p" * 16, size=None):
    fields = {
        "uuid": "e" * 16,
        "type": kind,
        "hostId": "h" * 16,
        "timestampNanos": time,
        "size": size and {"long": size},
    }
    fields |= {"subject": subject and {UUID: subject}, "predicateObject": {UUID: "o" * 16}}
    empty = "sequence threadId predicateObjectPath predicateObject2 predicateObject2Path name parameters location"
    fields |= dict.fromkeys([*empty.split(), "programPoint", "properties"])
    return {"datum": {EVENT: fields}, "CDMVersion": "18", "source": "SOURCE_FREEBSD_DTRACE_CADETS"}


RECORDS = [
    event(DURING + 1, size=100),
    event(DURING + 2_000_001, "EVENT_READ", size=40),
    event(DURING + 10**9, "EVENT_SENDTO", subject=None, size=7),
    event(DURING + 86_400 * 10**9),
    event(0) | {"datum": {"com.bbn.tc.schema.avro.cdm18.TimeMarker": {"tsNanos": DURING}}},
]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)


@pytest.fixture
def labels(tmp_path):
    (tmp_path / "node_Nginx_Backdoor_06.csv").write_text("P" * 16 + ",{'subject': 'nginx'},1\n")
    return tmp_path


@pytest.mark.parametrize("at_once", [1, 100])
def test_events_become_labelled_rows_and_windows(labels, monkeypatch, at_once):
    monkeypatch.setattr(darpa, "EVENTS_AT_ONCE", at_once)
    (labels / "a.json.gz").write_bytes(gzip.compress(LINES.encode()))
    (labels / "a.json.zst").write_bytes(zstd.compress(LINES.encode()))
    rows = read_e3([labels / "a.json.gz"], labels)
    assert read_e3([labels / "a.json.zst"], labels).drop(columns="source").equals(rows.drop(columns="source"))
    assert rows["label"].tolist() == ["Nginx_Backdoor_06", "benign", "benign"]  # a label holds only during its attack
    assert rows[["duration", "fwd_bytes", "bwd_bytes", "protocol"]].to_numpy().tolist() == [
        [2000, 100, 40, 0],
        [0, 7, 0, 6],
        [0] * 4,
    ]
    assert Replay.of(rows, windows=True).records.features().shape == (3, 41)


def test_a_cut_line_is_named(labels):
    (labels / "a.json").write_text(LINES[:-9])
    with pytest.raises(InputError, match="line 5 is not a CDM18 record"):
        read_e3([labels / "a.json"], labels)


def test_those_records_validate_against_the_real_schema(real_data):
    schema = fastavro.parse_schema(json.loads((real_data / "darpa-e3-fragments/TCCDMDatum.avsc").read_text()))
    decoded = list(fastavro.json_reader(io.StringIO(LINES), schema))
    assert len(decoded) == 5 and all(fastavro.validate(record, schema) for record in decoded)


def test_the_real_fragments(real_data):
    folder = real_data / "darpa-e3-fragments"
    rows = read_e3(sorted(folder.glob("*.jsonl")), folder / "labels")
    assert (rows["fwd_packets"] + rows["bwd_packets"]).sum() == 251 and rows["timestamp"].is_monotonic_increasing
    first = rows[rows["timestamp"] == pd.Timestamp(1523028709896164, unit="us")]
    assert set(first["label"]) == {"Nginx_Backdoor_06"} and rows["label"].nunique() >= 6
