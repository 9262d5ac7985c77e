"""The logs that people have: each meter's own layout, in the containers and folders that they come in."""

import gzip
import json
import struct
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from packet_attacker import as_lists, write_pcap

import aegislib
from aegislib import InputError, read_flows
from aegislib.cli import main
from aegislib.flows import lines, reading
from aegislib.flows.formats import ENDS
from aegislib.flows.simulator import simulate_packets
from aegislib.study.reading_speed import as_zeek

# One flow of 1.5 s, with 3 packets and 180 bytes out and 2 and 104 back, as each meter writes it.
FLOW = {"protocol": 6, "duration": 1.5e6, "fwd_packets": 3, "bwd_packets": 2, "fwd_bytes": 180, "bwd_bytes": 104}
STARTED = pd.Timestamp("2023-11-14 22:13:20")
ZEEK = {"ts": 1700000000.0, "uid": "C1", "id.orig_h": "192.0.2.1", "id.resp_h": "192.0.2.9", "proto": "tcp"}
ZEEK |= {"duration": 1.5, "orig_pkts": 3, "orig_ip_bytes": 180, "resp_pkts": 2, "resp_ip_bytes": 104}
COUNTED = {"pkts_toserver": 3, "pkts_toclient": 2, "bytes_toserver": 180, "bytes_toclient": 104}
TIMED = {"start": "2023-11-15T00:13:20.000000+0200", "end": "2023-11-15T00:13:21.500000+0200", "age": 1}
EVE = {"timestamp": "2023-11-15T09:00:00.000000+0200", "event_type": "flow", "proto": "TCP", "flow": COUNTED | TIMED}
STATS, ALERT = {"event_type": "stats", "stats": {"uptime": 8}}, EVE | {"event_type": "alert"}
NFDUMP = "ts,te,td,sa,da,sp,dp,pr,ipkt,ibyt,opkt,obyt\n"
SUMMARY = "Summary\nflows,bytes,packets,avg_bps,avg_pps,avg_bpp\n2,284,5,1514,3,56\n"
UNSW = "192.0.2.1,1390,192.0.2.9,80,tcp,FIN,1.5,180,104,31,29,0,0,http,9.5,6.5,3,2" + ",0" * 10
UNSW += ",1700000000,1700000001" + ",0" * 17 + ",,0\n"


def json_lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def read(tmp_path, text, name="log"):
    (tmp_path / name).write_text(text)
    return read_flows(tmp_path / name)


@pytest.mark.parametrize(
    ("meter", "text", "skipped"),
    [
        ("zeek", json_lines(ZEEK), 0),
        ("zeek", json_lines(ZEEK | {"ts": "2023-11-14T22:13:20.000000Z"}), 0),
        ("zeek", json_lines({"_path": "dns", "ts": 1.0, "query": "example.org"}, ZEEK | {"_path": "conn"}), 1),
        (
            "zeek",
            "1700000000.0\tC1\t192.0.2.1\t5\t192.0.2.9\t80\ttcp\t-\t1.5\t0\t0\tSF\tT\tF\t0\tSh\t3\t180\t2\t104\t-\n",
            0,
        ),
        ("suricata", json_lines(STATS, ALERT, EVE), 2),
        ("nfdump", NFDUMP + "2023-11-14 22:13:20,,1.500,192.0.2.1,192.0.2.9,5,80,TCP,3,180,2,104\n" + SUMMARY, 3),
        (
            "nfstream",
            "protocol,bidirectional_first_seen_ms,bidirectional_duration_ms,src2dst_packets,src2dst_bytes,"
            "dst2src_packets,dst2src_bytes\n6,1700000000000,1500,3,180,2,104\n",
            0,
        ),
        (
            "cicflowmeter-python",
            "protocol,timestamp,flow_duration,tot_fwd_pkts,tot_bwd_pkts,totlen_fwd_pkts,totlen_bwd_pkts,cwr_flag_count\n"
            "6,2023-11-14 22:13:20,1.5,4,2,180,104,0\n",
            0,
        ),
        (
            "argus-by-direction",
            "StartTime,Dur,Proto,SrcPkts,DstPkts,SrcBytes,DstBytes\n5,0,man,0,0,0,0\n1700000000,1.5,tcp,3,2,180,104\n",
            1,
        ),
        ("unsw-nb15", UNSW, 0),
    ],
)
def test_each_meter_gives_the_same_flow_and_counts_its_other_lines(tmp_path, caplog, meter, text, skipped):
    flows = read(tmp_path, text)
    assert flows[[*FLOW, "timestamp", "meter"]].to_dict("records") == [FLOW | {"timestamp": STARTED, "meter": meter}]
    assert (f"log: skipped {skipped} line" in caplog.text) if skipped else not caplog.text
    assert read(tmp_path, flows.to_csv(index=False), "again.csv")[list(FLOW)].equals(flows[list(FLOW)])


def test_raw_unsw_reads_the_same_with_its_official_names(tmp_path):
    names = (
        "srcip,sport,dstip,dsport,proto,state,dur,sbytes,dbytes,sttl,dttl,sloss,dloss,service,Sload,Dload,Spkts,Dpkts"
        + "".join(f",a{k}" for k in range(10))
        + ",Stime,Ltime"
        + "".join(f",b{k}" for k in range(17))
    )
    kept = [*FLOW, "timestamp", "src_ip", "label"]
    named = read(tmp_path, f"{names},attack_cat,Label\n{UNSW * 30}")[kept]
    assert len(named) == 30 and named.equals(read(tmp_path, UNSW * 30)[kept])


def test_fields_that_the_first_records_lack_are_still_read(tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "HEAD_BYTES", 400)
    unset = {name: value for name, value in ZEEK.items() if name != "duration"}
    assert read(tmp_path, json_lines(*[unset] * 9, ZEEK))["duration"].iat[-1] == 1.5e6
    assert read(tmp_path, json_lines(*[STATS] * 20, EVE))[list(FLOW)].to_dict("records") == [FLOW]


def test_argus_keeps_its_totals_and_its_clock_passes_midnight(tmp_path):
    rows = "".join(f"{time},1.5,tcp,5,284,180,3,2,104\n" for time in ("23:59:58.5", "00:00:01.0", "23:59:59.0"))
    flows = read(tmp_path, "StartTime,Dur,Proto,TotPkts,TotBytes,SrcBytes,SrcPkts,DstPkts,DstBytes\n" + rows)
    assert flows["meter"][0] == "argus" and "fwd_packets" not in aegislib.flow_features(flows)
    assert flows["timestamp"].diff().dt.total_seconds()[1:].tolist() == [2.5, -2]


ONE_WAY = "".join(
    f"2023-11-14 22:13:20,,1.5,{ends},TCP,3,180,0,0\n"
    for port in range(5000, 5003)
    for ends in (f"192.0.2.1,192.0.2.9,{port},80", f"192.0.2.9,192.0.2.1,80,{port}")
)
FIELDS = "#fields\tproto\tduration\torig_pkts\tresp_pkts\ntcp\t1.5\t3\t2\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (NFDUMP + ONE_WAY, "one-way.*nfdump -B"),
        ("firstSeen,duration,proto,packets,bytes\n2023-11-14 22:13:20,1.5,6,3,180\n", "one-way.*nfdump -B"),
        ("StartTime,Proto,TotPkts,TotBytes\n19:06:07,udp,1,87\n", r"lacks .* 'Dur' .*ra -u"),
        (json_lines(STATS, ALERT), "no rows of flows"),
        (json.dumps([ZEEK], indent=1), "one whole object on each line"),
        (json_lines(ZEEK) + '{"ts": 17\n' + json_lines(ZEEK), "'{\"ts\": 17' is not one JSON object"),
        (json_lines(ZEEK, ZEEK | {"orig_pkts": "3"}), "another type of value in 'orig_pkts'"),
        (FIELDS + FIELDS.replace("orig_pkts\tresp_pkts", "resp_pkts\torig_pkts"), "a later #fields line"),
    ],
)
def test_logs_that_cannot_be_read_rightly_are_refused_by_name(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


@pytest.fixture
def today(as_written):
    return as_written[:40].assign(Timestamp=lambda table: table["Timestamp"].dt.floor("s"))


def test_a_folder_is_read_or_named(today, saved, tmp_path, capsys):
    (folder := tmp_path / "week" / "tue").mkdir(parents=True)
    folder, text = folder.parent, today.to_csv(index=False).encode()
    files = {"tue/tue.csv": text, "wed.txt": text, "mon.csv.1": text, "thu.csv.zst": pa.compress(text, "zstd", True)}
    files |= {"dns.log": b"#fields\tts\tuid\tquery\n1.0\tC1\texample.org\n", "empty.log.gz": gzip.compress(b"")}
    for name, content in files.items():
        (folder / name).write_bytes(content)
    with pd.ExcelWriter(folder / "fri.xlsx") as workbook:
        today.to_excel(workbook, sheet_name="flows", index=False)
        pd.DataFrame({"note": ["from the sensor"]}).to_excel(workbook, sheet_name="notes")
    with zipfile.ZipFile(folder / "sat.zip", "w") as archive:
        for name, content in {"a/sat.csv": text, "b/sat.csv": text, "README.md": b"flows"}.items():
            archive.writestr(name, content)
    for earlier in ("", "alerts.csv"):
        assert main(["score", str(saved), str(folder), "--out", str(folder / "alerts.csv")]) == 0
        said = capsys.readouterr().err
        assert all(name in said for name in ("tue/", "wed.txt", "dns.log", "empty", "notes", "README.md", earlier))
        scores = pd.read_csv(folder / "alerts.csv").groupby("source")["score"].agg(tuple)
        assert list(scores.index) == ["a/sat.csv", "b/sat.csv", "fri.xlsx/flows", "mon.csv.1", "thu.csv.zst"]
        assert scores.nunique() == 1 and len(scores.iat[0]) == 40
    assert main(["score", str(saved), str(folder / "dns.log"), "--out", str(folder / "alerts.csv")]) == 2


def test_a_log_that_is_still_being_written_is_answered_up_to_its_last_line(today, saved, tmp_path, capsys, caplog):
    (path := tmp_path / "a.csv").write_text(today.to_csv(index=False)[:-50])
    assert main(["score", str(saved), str(path), "--out", str(tmp_path / "out.csv")]) == 0
    assert len(pd.read_csv(tmp_path / "out.csv")) == 39 and "last line, which is cut short" in capsys.readouterr().err
    assert len(read(tmp_path, json_lines(ZEEK, ZEEK)[:-9])) == 1 and caplog.text.count("cut short") == 2


@pytest.mark.parametrize("size", [150, 700, 3000])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_no_cut_between_pieces_changes_a_row(today, tmp_path, monkeypatch, size, ending):
    noted = today.assign(note=['one\n"two",\nthree', "x", "é", ""] * 10)
    text = "A title" + ending * 2 + noted.to_csv(index=False, lineterminator=ending)
    whole = read(tmp_path, text)
    monkeypatch.setattr(lines, "BATCH_BYTES", size)
    assert whole["note"].tolist() == noted["note"].tolist() and read(tmp_path, text).equals(whole)


@pytest.mark.parametrize("value", [np.nan, -1, np.inf])
def test_an_unknown_measurement_never_passes_as_benign(policy, flows, value):
    benign = flows[(flows["label"] == "BENIGN") & (policy.score(flows)["alert"] == 0)][:50]
    for column in policy.threat.schema.columns:
        answers = policy.score(benign.assign(**{column: value}))
        assert (answers[["alert", "repaired"]] == 1).all(axis=None) and (answers["score"] > policy.threshold).all()
    mixed = pd.concat([benign, benign.assign(fwd_bytes=value)])
    assert aegislib.evaluate(policy, mixed, queries=1)["false_positive_rate"] == 0.5


def test_what_zeek_leaves_unset_is_no_damage(flows):
    zeek = as_zeek(flows)
    policy = aegislib.tune(zeek.assign(label=flows["label"]), queries=1, thorough=False)
    unset = zeek[:3].assign(duration=np.nan, resp_bytes=np.nan, orig_pkts=[1, 1, 9], resp_pkts=[0, 1, 0])
    assert policy.score(unset)["repaired"].tolist() == [0, 0, 1]
    assert policy.score(unset.assign(resp_bytes=0))["repaired"].tolist() == [0, 1, 1]


def test_a_blank_that_a_table_often_has_is_no_damage():
    table = pd.DataFrame(np.random.default_rng(0).random((3000, 2)), columns=["a", "b"])
    table = table.assign(label=table["a"] > 0.5, b=table["b"].where(table["b"] > 0.3))
    policy = aegislib.tune(table, format="table", eps=0.01, queries=1, thorough=False)
    assert policy.score(pd.DataFrame({"a": [0.1, np.nan], "b": [np.nan, 0.5]}))["alert"].tolist() == [0, 1]


def test_input_past_the_memory_that_is_free_is_refused_early(today, tmp_path, monkeypatch):
    (tmp_path / "a.csv").write_text(today.to_csv(index=False) * 20 + "a broken line, never reached\n")
    monkeypatch.setattr(lines, "BATCH_BYTES", 5000)
    monkeypatch.setattr(reading, "free_memory", lambda: 100_000)
    with pytest.raises(InputError, match=r"memory that is free holds about \d+ of these rows"):
        aegislib.tune(tmp_path / "a.csv")


def test_from_two_captures_to_alerts_with_no_other_step(tmp_path):
    identifiers, packets = simulate_packets(1500)
    flows, is_benign = as_lists(packets), (identifiers["label"] == "BENIGN").to_numpy()
    for name, chosen in (("benign", is_benign), ("attacks", ~is_benign)):
        kept = [flows[k] for k in np.flatnonzero(chosen)]
        write_pcap(tmp_path / f"{name}.pcap", kept, identifiers["protocol"][chosen].astype(int).tolist())
    captures, out = [str(tmp_path / f"{name}.pcap") for name in ("benign", "attacks")], tmp_path / "alerts.csv"
    assert main(["tune", *captures, "--out", str(tmp_path / "policy"), "--queries", "8", "--max-fpr", "0.05"]) == 0
    assert main(["score", str(tmp_path / "policy"), *captures, "--out", str(out)]) == 0
    rates = pd.read_csv(out).groupby("source")["alert"].agg(["mean", "size"])
    assert rates["size"].to_dict() == {"attacks.pcap": (~is_benign).sum(), "benign.pcap": is_benign.sum()}
    assert rates["mean"]["attacks.pcap"] > 0.4 and rates["mean"]["benign.pcap"] < 0.05
    (tmp_path / "words.pcap").write_text("no capture")
    with pytest.raises(InputError, match="cannot be read as a packet capture"):
        read_flows(tmp_path / "words.pcap")


def test_real_meters_agree_on_one_capture(real_data):
    folder = real_data.parent / "meters/one-capture"
    if not folder.is_dir():
        pytest.skip("the meters' recorded output is not beside AEGIS_DATA")

    def by_flow(name):
        flows = read_flows(folder / name).astype({"src_port": float, "dst_port": float})
        packets = flows["packets"] if "packets" in flows else flows["fwd_packets"] + flows["bwd_packets"]
        ends = [frozenset(map(str, row)) for row in flows[list(ENDS)].to_numpy()]
        return pd.DataFrame({"packets": packets, "duration": flows["duration"]}).set_axis(ends)

    truth = by_flow("cicflowmeter-corrected.csv")
    others = ["argus-epoch", "argus-management-rows", "argus-time-of-day", "cicflowmeter-python", "nfdump-two-way"]
    for name in [*(f"{each}.csv" for each in others), "nfstream.csv", "capture.pcap"]:
        flows = by_flow(name)
        flows = flows[flows.index.isin(truth.index)].reindex(truth.index)
        assert len(flows) == 31 and flows["packets"].equals(truth["packets"]), name
        assert (flows["duration"] - truth["duration"]).abs().max() <= 1000, name  # some clocks tick in milliseconds
    directed, totals = (read_flows(folder / f"argus-{name}.csv") for name in ("by-direction", "epoch"))
    assert (directed["fwd_packets"] + directed["bwd_packets"]).equals(totals["packets"])


def test_the_ctu13_codebook_goes_by_content_and_not_by_name(real_data, tmp_path):
    original = real_data / "ctu13-sample/discretized_scenario_11.csv"
    header, _, *rest = original.read_text().splitlines(keepends=True)
    assert read(tmp_path, original.read_text(), "mine.csv")["protocol"].equals(read_flows(original)["protocol"])
    assert read(tmp_path, header + "".join(rest), original.name)["protocol"].isna().all()


def test_no_row_is_lost_above_a_later_header(today, tmp_path):
    whole = today.to_csv(index=False)
    with pytest.raises(InputError, match="is above the header"):
        read(tmp_path, today.to_csv(index=False, header=False) + whole)
    with pytest.raises(InputError, match="values where the header has"):
        read(tmp_path, whole + today.assign(**{"ICMP Code": 0}).to_csv(index=False))


def test_a_cut_that_could_pass_unseen_is_named(tmp_path, caplog):
    assert len(read(tmp_path, "Dur,TotPkts,TotBytes,SrcBytes\n1,2,184,9")) == 1 and "may be cut short" in caplog.text
    (tmp_path / "day").mkdir()
    (tmp_path / "day/conn.log").write_text(json_lines(ZEEK, ZEEK, ZEEK)[9:])
    with pytest.raises(InputError, match="is not one JSON object"):
        read_flows(tmp_path / "day")


def test_a_capture_reads_alike_on_any_link_and_says_where_it_is_cut(tmp_path, caplog):
    identifiers, packets = simulate_packets(30)
    write_pcap(path := tmp_path / "a.pcap", as_lists(packets), identifiers["protocol"].astype(int).tolist())
    whole, data = read_flows(path), path.read_bytes()
    records, at = [], 24
    while at < len(data):  # without Ethernet's header
        *time, size, _ = struct.unpack_from("<IIII", data, at)
        records.append(struct.pack("<IIII", *time, size - 14, size - 14) + data[at + 30 : at + 16 + size])
        at += 16 + size
    path.write_bytes(data[:20] + struct.pack("<I", 101) + b"".join(records))
    assert read_flows(path).equals(whole) and not caplog.text
    path.write_bytes(data[:-5])
    assert len(read_flows(path)) and "the capture is cut short" in caplog.text
    path.write_bytes(data[:20] + struct.pack("<I", 189) + data[24:])
    with pytest.raises(InputError, match="no IP packet on its link type"):
        read_flows(path)
