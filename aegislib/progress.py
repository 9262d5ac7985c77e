"""Progress bars for long steps: on a terminal, or when AEGIS_PROGRESS is 1."""

import os
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def progress(steps: Iterable[Any] | None, description: str, *, hidden: bool = False, **options: Any) -> tqdm:
    disable = hidden or {"1": False, "0": True}.get(os.environ.get("AEGIS_PROGRESS", ""))
    return tqdm(steps, description, disable=disable, leave=False, ncols=80, **options)
