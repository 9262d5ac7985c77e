"""Results of cells on disk, one file each: a table or a dictionary of tensors, behind its own checksum."""

import hashlib
import io
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import safetensors.torch

from aegislib.files import write_atomically


class Stored(NamedTuple):
    value: Any
    seconds: float


def encode(value: Any, seconds: float) -> bytes:
    is_table = isinstance(value, pd.DataFrame)
    body = (
        value.to_parquet(index=False)
        if is_table
        else safetensors.torch.save({k: v.cpu().contiguous() for k, v in value.items()})
    )
    content = json.dumps({"table": is_table, "seconds": seconds}).encode() + b"\n" + body
    return hashlib.sha256(content).digest() + content


def decode(raw: bytes) -> Stored | None:
    """None if the bytes were cut short or altered."""
    if hashlib.sha256(raw[32:]).digest() != raw[:32]:
        return None
    head, _, body = raw[32:].partition(b"\n")
    about = json.loads(head)
    if about["table"]:
        return Stored(pd.read_parquet(io.BytesIO(body)), about["seconds"])
    # safetensors gives its names in a new order each time, which would change the key of a cell that takes them.
    return Stored(dict(sorted(safetensors.torch.load(body).items())), about["seconds"])


@dataclass(frozen=True)
class Store:
    folder: Path

    def get(self, key: str) -> Stored | None:
        path = self.folder / key
        return decode(path.read_bytes()) if path.is_file() else None

    def put(self, key: str, raw: bytes) -> None:
        write_atomically(self.folder / key, raw)
