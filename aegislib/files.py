"""Writing files safely: a crash leaves the old one whole, and text stays text."""

import hashlib
import os
import re
import shutil
import uuid
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from aegislib.errors import InputError

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

PathLike = str | os.PathLike[str]
MARKED_BYTES = 4_096
# Spelt out, because `\s` sends pandas from Arrow's regular expressions to Python's, which are ten times slower.
SPACE = "[\t-\r\x1c- \x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000]"


@contextmanager
def replacing_all(*paths: PathLike) -> Iterator[list[Path]]:
    """Yield a scratch path beside each of `paths`. They take their places, and their permissions, only if the block
    succeeds and all are on disk."""
    targets = [Path(path).expanduser().resolve() for path in paths]
    scratches = [target.with_name(f".{uuid.uuid4().hex[:12]}-{target.name}") for target in targets]
    try:
        for target, scratch in zip(targets, scratches, strict=True):
            target.parent.mkdir(parents=True, exist_ok=True)
            scratch.touch(0o600 if target.exists() else 0o666)
        yield scratches
        for target, scratch in zip(targets, scratches, strict=True):
            with scratch.open("rb+") as written:
                os.fsync(written.fileno())
            if target.exists():
                shutil.copymode(target, scratch)
        for target, scratch in zip(targets, scratches, strict=True):
            scratch.replace(target)
    finally:
        for scratch in scratches:
            scratch.unlink(missing_ok=True)


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    with replacing_all(path) as (scratch,):
        yield scratch


def write_all(contents: Mapping[Path, bytes | str]) -> None:
    """Every file, or none."""
    with replacing_all(*contents) as scratches:
        for scratch, content in zip(scratches, contents.values(), strict=True):
            scratch.write_bytes(content.encode(errors="backslashreplace") if isinstance(content, str) else content)


def write_atomically(path: PathLike, content: bytes | str) -> None:
    write_all({Path(path): content})


def require_writable(path: Path, mark: bytes) -> None:
    """Refuse, before any work, a file that could not be written, or that is not ours to replace.

    mark: a regular expression that every file of ours of this kind matches near its start.
    """
    nearest = next(each for each in path.resolve().parents if each.exists())
    if not nearest.is_dir() or (path.exists() and not path.is_file()):
        raise InputError(f"cannot write {path}: {path if path.exists() else nearest} is in the way")
    for each in (nearest, path):
        if each.exists() and not (os.access(each, os.W_OK) and each.stat().st_mode & 0o222):
            raise InputError(f"cannot write {path}: {each} is read-only")
    if path.exists():
        with path.open("rb") as file:
            start = file.read(MARKED_BYTES)
        if path.suffix.lower() == ".gz":
            with suppress(zlib.error):
                start = zlib.decompressobj(wbits=31).decompress(start)
        if start and not re.search(mark, start):
            raise InputError(f"{path} was not written by this command: move it, or choose another --out")


def same_file(a: PathLike, b: PathLike) -> bool:
    return Path(a).exists() and Path(b).exists() and Path(a).samefile(b)


def as_text(column: pd.Series, *, guarded: bool = True) -> pd.Series:
    """Values for a CSV file. guarded: an apostrophe goes before any that a spreadsheet would run as a formula."""
    import pandas as pd
    import pyarrow as pa

    if column.dtype.kind in "iuf":  # whole numbers are written without a point
        numbers = pa.array(column)
        with suppress(pa.ArrowInvalid):
            numbers = numbers.cast(pa.int64())
        return pd.Series(numbers.cast(pa.large_string()), column.index, "str")
    text = column.astype("str")
    if not guarded or not _may_start_formula(pa.array(text)):
        return text
    risky = text.str.match(rf"{SPACE}*[=+@-]|[\t\r]", na=False)
    return text.mask(risky & ~text.str.fullmatch(r"[-+]?\d*\.?\d*", na=False), "'" + text)


def _may_start_formula(text: pa.Array) -> bool:
    """Whether any value starts with something other than an ASCII letter or digit, which is quick to rule out."""
    import pyarrow.compute as pc

    starts = pc.binary_slice(text.cast("large_binary"), 0, 1).unique().drop_null().to_pylist()
    return not all(start.isalnum() or not start for start in starts)


def file_digest(path: PathLike, algorithm: str = "sha256") -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


def shipped(folder: str) -> Path:
    """`notebooks` or `results`: inside the package once installed from a wheel, and beside it in a checkout."""
    package = Path(__file__).parent
    return package / folder if (package / folder).is_dir() else package.parent / folder
