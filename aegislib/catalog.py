"""The public datasets: where each file lives, its checksum, and how to fetch it."""

import csv
import gzip
import hashlib
import os
import zlib
from pathlib import Path
from typing import NamedTuple

from aegislib.errors import InputError
from aegislib.files import PathLike, file_digest, replacing

MANIFEST = Path(__file__).with_name("manifest.tsv")
DATASETS = {
    "mnist": "70,000 digits (LeCun, Cortes and Burges)",
    "cicids2017-sample": "43,419 flows of the corrected CICIDS2017; a third party's extract",
    "ctu13-sample": "the labelled flows of CTU-13 scenarios 11 and 12; a third party's extract",
    "unsw-nb15": "one partition of UNSW-NB15, 82,332 rows; a third party's copy",
    "nf-unsw-sample": "24,347 rows of NF-UNSW-NB15 v1; a third party's extract",
    "nf-botiot-sample": "278,781 rows of NF-BoT-IoT v2; a third party's extract",
    "iot23-sample": "seven scenarios of IoT-23 as Zeek logs, 43,246 flows; third parties' copies",
    "zeek-days": "three days of three Windows hosts as Zeek logs, 19,451 flows (Stratosphere Laboratory)",
    "darpa-e3-fragments": "251 events of DARPA TC Engagement 3, its schema and node labels; third parties' extracts",
    "format-examples": "short files in the original CICIDS2017 and CTU-13 spellings; third parties' extracts",
    "cicids2017": "the whole corrected CICIDS2017, 344 MB",
    "ctu13": "all 13 scenarios of CTU-13",
}
LARGE = ("cicids2017", "ctu13")


class Entry(NamedTuple):
    file: str
    checksum: str
    url: str


def data_root(root: PathLike | None = None) -> Path:
    """`root`, else $AEGIS_DATA, else `data/` in the current folder."""
    return Path(root or os.environ.get("AEGIS_DATA") or "data").expanduser().resolve()


def entries(name: str) -> list[Entry]:
    if name not in DATASETS:
        raise InputError(f"unknown dataset {name!r}: choose from {', '.join(DATASETS)}")
    with MANIFEST.open(encoding="utf-8", newline="") as file:
        listed = [Entry(**row) for row in csv.DictReader(file, delimiter="\t")]
    return [entry for entry in listed if entry.file.startswith(f"{name}/")]


def checksum(name: str) -> str:
    """One fingerprint for a whole dataset."""
    return hashlib.sha256("".join(entry.checksum for entry in entries(name)).encode()).hexdigest()


def _matches(path: Path, expected: str) -> bool:
    algorithm, digest = expected.split(":")
    if algorithm != "unpacked-md5":
        return file_digest(path, algorithm) == digest
    try:  # MNIST's mirrors compress the same bytes differently
        return hashlib.md5(gzip.decompress(path.read_bytes()), usedforsecurity=False).hexdigest() == digest
    except OSError, EOFError, zlib.error:
        return False


def verify(name: str, root: PathLike | None = None) -> dict[str, str]:
    """Each file of the dataset: "ok", "missing" or "corrupt"."""

    def state(entry: Entry) -> str:
        path = data_root(root) / entry.file
        return "missing" if not path.is_file() else "ok" if _matches(path, entry.checksum) else "corrupt"

    return {entry.file: state(entry) for entry in entries(name)}


def files(name: str, root: PathLike | None = None) -> list[Path]:
    """The dataset's files, checked. Nothing is downloaded: an absent or altered file is an error."""
    for file, state in (states := verify(name, root)).items():
        if state != "ok":
            raise InputError(
                f"{file} is {state} in {data_root(root)}: run `aegis data fetch {name}`, "
                "or point --data or AEGIS_DATA at a folder that has it"
            )
    return [data_root(root) / file for file in states]


def fetch(name: str, root: PathLike | None = None) -> list[Path]:
    """Download the files that are missing or corrupt. A file appears only once its checksum is right."""
    import pooch

    states = verify(name, root)
    for entry in entries(name):
        if states[entry.file] == "ok":
            continue
        with replacing(data_root(root) / entry.file) as scratch:
            try:
                pooch.HTTPDownloader(progressbar=True, timeout=60)(entry.url, str(scratch), None)
            except OSError as error:
                raise OSError(
                    f"could not download {entry.url} ({type(error).__name__}): "
                    f"save it by hand as {data_root(root) / entry.file}"
                ) from error
            if not _matches(scratch, entry.checksum):
                raise OSError(f"{entry.url} does not have the expected checksum, so it was not kept")
    return [data_root(root) / file for file in states]
