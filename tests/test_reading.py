import bz2
import gzip
import zipfile

import numpy as np
import pandas as pd
import pytest

from aegislib import InputError, read_flows
from aegislib.files import SPACE
from aegislib.flows import lines, parsing
from aegislib.flows import reading as flows_module
from aegislib.flows.formats import column_tables
from aegislib.flows.labels import families
from aegislib.flows.splits import TEST, TRAIN, VALIDATION, split, time_blocks


@pytest.fixture
def small(as_written):
    return as_written.head(60).assign(Timestamp=lambda table: table["Timestamp"].dt.floor("s"))


def read_text(tmp_path, text, name="flows.csv", **options):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_flows(tmp_path / name, **options).drop(columns="source")


def csv(table, **options):
    return table.to_csv(**{"index": False} | options)


AS_PEOPLE_SAVE_IT = {
    "semicolons and decimal commas": lambda t: csv(t, sep=";", decimal=","),
    "tabs": lambda t: csv(t, sep="\t"),
    "quoted": lambda t: csv(t, quoting=1),
    "bom and crlf": lambda t: "\ufeff" + csv(t, lineterminator="\r\n"),
    "old mac line ends": lambda t: csv(t, lineterminator="\r"),
    "upper case": lambda t: csv(t.rename(columns=str.upper)),
    "snake case": lambda t: csv(t.rename(columns=lambda name: name.lower().replace(" ", "_"))),
    "spaces": lambda t: csv(t).replace(",", ", "),
    "index": lambda t: csv(t, index=True),
    "title": lambda t: "Flows, exported on Monday\n\n" + csv(t),
    "blank rows": lambda t: csv(t).replace("\n", "\n\n", 3) + ("," * (t.shape[1] - 1) + "\n") * 3 + "  \n",
    "totals": lambda t: (
        csv(t[:20]) + "Subtotal" + ",7" * (t.shape[1] - 1) + "\n" + csv(t[20:]) + "TOTAL:" + ",9" * (t.shape[1] - 1)
    ),
    "notes": lambda t: csv(t[:20]) + "After the restart" + "," * (t.shape[1] - 1) + "\n" + csv(t[20:], header=False),
    "header repeated": lambda t: csv(t[:20]) + csv(t[20:]),
    "trailing separators": lambda t: csv(t[:0]) + csv(t, header=False).replace("\n", ",\n"),
    "thousands": lambda t: csv(t.assign(**{"Flow Duration": t["Flow Duration"].map("{:,.0f}".format)})),
    "day first": lambda t: csv(t, date_format="%d.%m.%Y %H:%M:%S"),
    "month first": lambda t: csv(t, date_format="%m/%d/%y %I:%M:%S %p"),
    "month named": lambda t: csv(t, date_format="%d %b %Y %H:%M:%S"),
    "zoned": lambda t: csv(t.assign(Timestamp=t["Timestamp"].dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"))),
    "exponents": lambda t: csv(t, float_format="%.16E"),
    "typed labels": lambda t: csv(t.assign(Label=t["Label"].replace("BENIGN", "ＢＥＮＩＧＮ."))),
    "protocol names": lambda t: csv(t.assign(Protocol=t["Protocol"].map({6: "TCP", 17: "udp"}))),
}


@pytest.mark.parametrize("variant", AS_PEOPLE_SAVE_IT)
def test_a_file_as_people_save_it_reads_as_the_clean_one(small, tmp_path, variant):
    clean = read_text(tmp_path, csv(small))
    assert clean["duration"].tolist() == small["Flow Duration"].tolist()
    pd.testing.assert_frame_equal(read_text(tmp_path, AS_PEOPLE_SAVE_IT[variant](small)), clean)


def test_containers_and_our_own_output_read_alike(small, tmp_path):
    clean = read_text(tmp_path, csv(small))
    with zipfile.ZipFile(tmp_path / "both.zip", "w") as archive:
        archive.writestr("a.csv", csv(small[:20]))
        archive.writestr("folder/b.csv", csv(small[20:]))
    saved = {
        "a.csv.gz": gzip.compress(csv(small).encode()),
        "a.csv.bz2": bz2.compress(csv(small).encode()),
        "a.zip": (tmp_path / "both.zip").read_bytes(),
        "a.parquet": small.to_parquet(),
        "ours.parquet": clean.to_parquet(),
        "ours.csv": csv(clean),
    }
    for name, content in saved.items():
        pd.testing.assert_frame_equal(read_text(tmp_path, content, name), clean, check_dtype=False, obj=name)


@pytest.mark.parametrize("spelling", [1, 2])
def test_the_other_cicflowmeter_spellings(small, tmp_path, spelling):
    other = {
        c.spellings[0]: " " + c.spellings[min(spelling, len(c.spellings) - 1)] for c in column_tables()["cicflowmeter"]
    }
    original = small.drop(columns=["Fwd RST Flags", "Bwd RST Flags"])
    read = read_text(tmp_path, csv(original.rename(columns=other)))
    pd.testing.assert_frame_equal(read, read_text(tmp_path, csv(original)))
    assert set(read["meter"]) == {"cicflowmeter-original"}


ZEEK = (
    "#separator \\x09\n#path\tconn\n"
    "#fields\tts\tuid\tid.orig_h\tproto\tduration\torig_pkts\torig_ip_bytes\tresp_pkts\tresp_ip_bytes\n"
    "#types\ttime\tstring\taddr\tenum\tinterval\tcount\tcount\tcount\tcount\n"
    "1700000000.5\tC1\t192.0.2.1\ttcp\t1.5\t3\t180\t2\t104\n1700000001.0\tC2\t192.0.2.2\tudp\t-\t1\t60\t0\t0\n"
    "#close\t2023-11-14\n"
)
MAPPING = "duration=ms:ms, fwd_packets=a, bwd_packets=b, fwd_bytes=c, bwd_bytes=d, protocol=p, counts=ip"


@pytest.mark.parametrize(
    ("text", "options", "meter"),
    [
        (ZEEK, {}, "zeek"),
        (
            "PROTOCOL,IN_PKTS,IN_BYTES,OUT_PKTS,OUT_BYTES,FLOW_DURATION_MILLISECONDS\n6,3,180,2,104,1500\n",
            {},
            "netflow",
        ),
        ("proto,dur,spkts,dpkts,sbytes,dbytes\ntcp,1.5,3,2,180,104\n", {}, "unsw-nb15"),
        ("p,ms,a,b,c,d\ntcp,1500,3,2,180,104\n", {"columns": MAPPING}, "mapped-ip"),
    ],
)
def test_other_meters_come_out_in_our_units(tmp_path, text, options, meter):
    read = read_text(tmp_path, text, **options)
    wanted = {"protocol": 6, "duration": 1.5e6, "fwd_packets": 3, "bwd_packets": 2, "fwd_bytes": 180, "bwd_bytes": 104}
    assert read.iloc[0][[*wanted, "meter"]].to_dict() == wanted | {"meter": meter}
    assert len(read) == (2 if meter == "zeek" else 1)
    pd.testing.assert_frame_equal(read_text(tmp_path, csv(read)), read, check_dtype=False)


def test_a_label_encoded_argus_file_has_unknown_protocols(tmp_path):
    header = "Dur,Proto,State,TotPkts,TotBytes,SrcBytes\n"
    assert read_text(tmp_path, header + "1,17,CON,2,200,70\n")["protocol"].tolist() == [17]
    assert read_text(tmp_path, header + "1,17,,2,200,70\n")["protocol"].tolist() == [17]
    for states in (["4"], ["4", ""], ["4.0", "NaN"], ["4", "-1"]):
        rows = "".join(f"1,17,{state},2,200,70\n" for state in states)
        assert read_text(tmp_path, header + rows)["protocol"].isna().tolist() == [True] * len(states)


def test_a_row_of_units_is_no_flow_but_a_row_with_one_measurement_is(tmp_path):
    text = "StartTime,Dur,Proto,sTos,TotPkts,TotBytes,SrcBytes,Label\n,,,bits,,,,\n,,,,2,,,Botnet\n"
    assert read_text(tmp_path, text)[["packets", "label"]].to_numpy().tolist() == [[2, "Botnet"]]
    assert read_text(tmp_path, "a,b,label\n,,x\n1,2,y\n", format="table")["label"].tolist() == ["x", "y"]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda t: "", "is empty"),
        (lambda t: csv(t[:0]), "no rows"),
        (lambda t: "a,b\n1,2\n", "no known flow format"),
        (lambda t: csv(t).encode("utf-16"), "not UTF-8"),
        (lambda t: csv(t)[:-90] + "\n", "values where the header has"),
        (lambda t: csv(t.assign(**{"Flow Duration": ["1"] * 59 + ["soon"]})), "data row 60, column 'duration': 'soon'"),
        (lambda t: csv(t.assign(**{"Total Fwd Packet": 0.25})), "not a whole count"),
        (lambda t: csv(t.assign(**{"Flow Duration": ["245"] * 59 + ["23.081"]}), sep=";"), "'23.081' is not a whole"),
        (lambda t: csv(t.assign(note=["x"] * 4 + ["Q"] + ["x"] * 55)).replace("Q", '"see'), "opens a quote"),
        (lambda t: csv(t.assign(note=["x"] * 58 + ["Q", "x"])).replace("Q", '"see').rstrip(), "opens a quote"),
        (
            lambda t: csv(t.assign(**{"Src IP": ["Q", "x", "Z"] * 20})).replace("Q", '"6').replace("Z", '7"'),
            'starts .2024-01-01 08:00:00,"6.* opens',
        ),
        (lambda t: csv(t.assign(**{"Flow IAT Std": "1,234"})), "decimal comma or a thousands comma"),
        (lambda t: csv(t.assign(Timestamp=["01/02/2024 10:00", "02/01/2024 10:00"] * 30)), "--dates"),
        (lambda t: csv(t.assign(Timestamp="39:35.1")), "not a date"),
        (lambda t: csv(pd.concat([t, t["Flow Duration"]], axis=1)), "appears twice"),
        (lambda t: "," * 3000 + "x\n1\n", "past the limit"),
    ],
)
def test_bad_files_get_one_clear_line(small, tmp_path, spoil, message):
    with pytest.raises(InputError, match=message) as raised:
        read_text(tmp_path, spoil(small))
    assert "\n" not in str(raised.value)


def test_files_that_do_not_belong_together_are_refused(small, tmp_path, monkeypatch):
    for name, text in {
        "a.csv": csv(small),
        "zeek.log": ZEEK,
        "less.csv": csv(small.drop(columns="Bwd PSH Flags")),
    }.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "cut.csv.gz").write_bytes(gzip.compress(csv(small).encode())[:-200])
    for other, message in (
        ("zeek.log", "not interchangeable"),
        ("less.csv", "lacks"),
        ("cut.csv.gz", "cannot be read"),
        ("no.csv", "no such"),
    ):
        with pytest.raises(InputError, match=message):
            read_flows(tmp_path / "a.csv", tmp_path / other)
    monkeypatch.setattr(flows_module, "MAX_ROWS", 100)
    with pytest.raises(InputError, match="limit of 100 rows"):
        read_flows(tmp_path / "a.csv", tmp_path / "a.csv")


def test_batches_join_up(small, tmp_path, monkeypatch):
    whole = read_text(tmp_path, csv(small))
    monkeypatch.setattr(lines, "BATCH_BYTES", 2000)
    pd.testing.assert_frame_equal(read_text(tmp_path, csv(small)), whole)


def test_a_flow_with_no_measurement_is_still_a_row_and_a_note_may_span_lines(small, tmp_path):
    kept = ["Timestamp", "Src IP", "Dst IP", "Label"]
    table = pd.concat([small[:30], small[30:31][kept], small[31:]]).assign(note='two,\n"lines"')
    assert read_text(tmp_path, csv(table))["duration"].isna().tolist() == [k == 30 for k in range(60)]


def test_odd_values_are_kept_and_no_row_is_dropped(small, tmp_path):
    odd = ["Infinity", "NaN", "-1", "", "n/a"]
    read = read_text(
        tmp_path, csv(small.head(5).assign(**{"Flow Duration": odd, "Label": "Web Attack – XSS"})).encode("cp1252")
    )
    np.testing.assert_equal(read["duration"].to_numpy(), [np.inf, np.nan, -1, np.nan, np.nan])
    assert set(read["label"]) == {"Web Attack - XSS"}


def test_times():
    def read(*texts, **options):
        return parsing.times(pd.Series(texts), **options).astype(str).tolist()

    assert read("6/7/2017 9:15", "6/7/2017 3:30", office_hours=True) == ["2017-07-06 09:15:00", "2017-07-06 15:30:00"]
    assert read("25/07/2024 02:10:00", office_hours=True) == ["2024-07-25 02:10:00"]
    assert read("07/03/2017 12:10 AM", "07/07/2017 12:10 PM") == ["2017-07-03 00:10:00", "2017-07-07 12:10:00"]
    assert read("01/02/2024 10:00", "02/01/2024 10:00", dates="month-first")[0] == "2024-01-02 10:00:00"
    assert read("1700000001") == read("1700000001000") == ["2023-11-14 22:13:21"]


def test_splits_keep_time_order():
    groups = np.repeat([0, 1], [1000, 100])
    parts = [split(groups, chronological=True, seed=seed) for seed in range(5)]
    assert len({(each == TRAIN).sum() for each in parts}) == 5
    for each in (part[groups == group] for part in parts for group in (0, 1)):
        assert (np.diff(each) >= 0).all() and (each == VALIDATION).mean() == pytest.approx(0.15, abs=0.011)
    shuffled = split(groups, chronological=False, seed=0)
    assert (shuffled[groups == 1] == TEST).sum() == 15 and (np.diff(shuffled[:1000]) < 0).any()


def test_blocks_are_stretches_of_time_that_one_stray_time_cannot_merge():
    times = pd.Series(pd.to_datetime(np.r_[0, 1e9 + np.arange(1000), np.nan, [5] * 9], unit="s"))
    blocks = time_blocks(times, np.repeat([0, 1], [1002, 9]))
    assert (np.diff(blocks[:1001]) >= 0).all() and 95 < len(set(blocks[:1001])) < 105 and (blocks[1001:] == -1).all()


def test_labels_appended_to_a_zeek_log_with_spaces_are_read(tmp_path):
    text = ZEEK.replace("resp_ip_bytes\n", "resp_ip_bytes\ttunnel_parents   label   detailed-label\n")
    text = text.replace("count\n", "count\tset[string]   string   string\n")
    text = text.replace("104\n", "104\t-   Malicious   C&C\n").replace("0\t0\n", "0\t0\t(empty)   benign   -\n")
    read = read_text(tmp_path, text).assign(source="")
    assert families(read).tolist() == ["C&C", "benign"] and read["bwd_bytes"].tolist() == [104, 0]


def test_the_real_files(real_data):
    expected = {"cicids2017-sample": (43_419, 16), "ctu13-sample": (20_678, 3), "unsw-nb15": (82_332, 10)}
    expected |= {"iot23-sample": (43_246, 6), "zeek-days": (19_451, 2)}
    expected |= {"nf-unsw-sample": (24_347, 10), "nf-botiot-sample": (278_781, 5)}
    for name, (rows, classes) in expected.items():
        read = read_flows(real_data / name)
        assert (len(read), families(read).nunique()) == (rows, classes)
    examples = {path.name: read_flows(path) for path in (real_data / "format-examples").iterdir()}
    assert {read["meter"].iat[0] for read in examples.values()} == {"cicflowmeter-original", "argus"}
    assert examples["cicids-85col-benign.csv"]["timestamp"].iat[0] == pd.Timestamp("2017-07-07 15:30")
    assert examples["ctu13-raw.binetflow"]["duration"].iat[0] == 3_599_986_572


def test_the_ctu13_codebook_agrees_with_the_traffic(real_data):
    """Payload with no room for a handshake is impossible on TCP, and usual on UDP and ICMP."""
    read = read_flows(real_data / "ctu13-sample").query("protocol != 255")
    assert len(read) == 20_672
    unshaken = (read["bytes"] > 80 * read["packets"]) & ((read["packets"] <= 3) | (read["bytes"] == read["fwd_bytes"]))
    for (_, protocol), share in unshaken.groupby([read["source"], read["protocol"]]).mean().items():
        assert share == 0 if protocol == 6 else share > 0.75


def test_space_is_pythons_whitespace():
    characters = pd.Series([chr(code) for code in range(0xD800)], dtype="str")
    assert characters.str.fullmatch(SPACE).tolist() == [character.isspace() for character in characters]
