"""Writing files safely: a crash leaves the old one whole, and text stays text."""

import hashlib
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

PathLike = str | os.PathLike[str]
# Spelt out, because `\s` sends pandas from Arrow's regular expressions to Python's, which are ten times slower.
SPACE = "[\t-\r\x1c- \x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000]"


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path beside `path`. It takes the place of `path` only if the block succeeds."""
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f".{uuid.uuid4().hex[:12]}-{target.name}")
    try:
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


def write_atomically(path: PathLike, content: bytes | str) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(content.encode() if isinstance(content, str) else content)


def same_file(a: PathLike, b: PathLike) -> bool:
    return Path(a).exists() and Path(b).exists() and Path(a).samefile(b)


def as_text(column: "pd.Series") -> "pd.Series":
    """Values for a CSV file. An apostrophe goes before any that a spreadsheet would run as a formula."""
    column = column.astype("Int64") if column.dtype.kind == "f" and (column.dropna() % 1 == 0).all() else column
    text = column.astype("str")
    risky = text.str.match(rf"{SPACE}*[=+@-]|[\t\r]", na=False)
    if not risky.any():
        return text
    return text.mask(risky & ~text.str.fullmatch(r"[-+]?\d*\.?\d*", na=False), "'" + text)


def file_digest(path: PathLike, algorithm: str = "sha256") -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


def shipped(folder: str) -> Path:
    """`notebooks` or `results`: inside the package once installed from a wheel, and beside it in a checkout."""
    package = Path(__file__).parent
    return package / folder if (package / folder).is_dir() else package.parent / folder
