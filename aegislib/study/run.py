"""What every notebook starts with: its checked parameters, and the place where its results are kept.

In "compute" mode a notebook runs its cells and writes `results/`. In "render" mode it only reads them. Either way
tables come from the CSV files, so both modes draw the same thing.
"""

import ast
import json
import os
import platform
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from matplotlib.figure import Figure

from aegislib.errors import InputError, whole_number
from aegislib.files import file_digest, shipped, write_atomically
from aegislib.study.fingerprint import code_fingerprint, data_checksums, versions
from aegislib.study.plots import save_figure, save_table, use_style
from aegislib.study.profiles import PROFILES, Profile
from aegislib.study.store import Store
from aegislib.study.sweep import Cell, run_cells

PARAMETERS = ("profile", "mode", "out", "data", "jobs", "scheduler", "force")


def hardware() -> str:
    processor = torch.cpu.get_capabilities().get("cpu_name") if hasattr(torch.cpu, "get_capabilities") else None
    card = f", {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
    return f"{processor or platform.machine()}, {os.cpu_count()} cores{card}, {platform.system()}"


def _read(path: Path) -> pd.DataFrame:
    """The copy joins its columns' blocks, of which a wide table has too many for pandas."""
    return pd.read_csv(path, keep_default_na=False, na_values=[""]).copy()


@dataclass
class Run:
    """out: where `results/` and `figures/` go. None renders the committed results and writes nothing."""

    notebook: str
    profile: str
    computing: bool
    out: Path | None
    jobs: int = 0
    scheduler: str = ""
    force: bool = False
    record: dict[str, Any] = field(default_factory=dict)
    _checked_code: set[str] = field(default_factory=set)
    _clock: float = field(default_factory=time.process_time)

    def _spend(self, seconds: float) -> None:
        """Add to the processor time on record: a cell's own, or this process's since it was last added to."""
        self.record["core_seconds"] = round(self.record["core_seconds"] + seconds, 1)
        self._clock = time.process_time()

    @property
    def results(self) -> Path:
        return shipped("results") if self.out is None else self.out / "results"

    @property
    def record_path(self) -> Path:
        return self.results / "provenance" / f"{self.notebook}.json"

    @property
    def data(self) -> Profile:
        return PROFILES[self.profile]

    def choose(self, quick: Any, standard: Any, paper: Any = None) -> Any:
        """A size for this profile. `paper` defaults to `standard`."""
        return {"quick": quick, "standard": standard, "paper": standard if paper is None else paper}[self.profile]

    def cells(self, function: Callable[..., Any], cells: Iterable[Cell]) -> list[Any]:
        """Each cell's value, from the store where possible. When rendering, nothing runs and each is None."""
        cells = list(cells)
        if self.out is None or not self.computing:
            self._warn_if_stale(function)
            return [None] * len(cells)
        store = Store(self.out / ".cells")
        stored = run_cells(function, cells, store, jobs=self.jobs, scheduler=self.scheduler, force=self.force)
        self._spend(sum(each.seconds for each in stored))
        self.record["code"][function.__name__] = code_fingerprint(function)
        for settings in cells:
            self.record["data"] |= data_checksums(settings)
        return [each.value for each in stored]

    def _warn_if_stale(self, function: Callable[..., Any]) -> None:
        """When redrawing a run's figures. A fingerprint holds bytecode, so only the same Python can check it."""
        name, same_python = function.__name__, self.record["python"].split(".")[:2] == [*map(str, sys.version_info[:2])]
        if self.out is None or not same_python or name in self._checked_code:
            return
        self._checked_code.add(name)
        if self.record["code"].get(name) not in (None, code_fingerprint(function)):
            print(f"{self.notebook}: {name} has changed since these results were computed", file=sys.stderr)

    def sweep(
        self, name: str, function: Callable[..., pd.DataFrame], cells: Iterable[Cell], seeds: int | None = None
    ) -> pd.DataFrame:
        """The cells' tables in one, with their scalar settings as columns. It keeps the seeds under `seeds`."""
        cells = list(cells)
        if not self.computing:
            self._warn_if_stale(function)

        def compute() -> pd.DataFrame:
            parts = []
            for settings, table in zip(cells, self.cells(function, cells), strict=True):
                scalars = {k: v for k, v in settings.items() if isinstance(v, str | int | float) and k not in table}
                parts.append(table.assign(**scalars)[[*scalars, *table.columns]])
            whole = pd.concat(parts, ignore_index=True)
            return whole if seeds is None else whole[whole["seed"] < seeds]

        return self.table(name, compute)

    def table(self, name: str, compute: Callable[[], pd.DataFrame]) -> pd.DataFrame:
        """A raw result. `compute` runs in this process, on every core, and is never served from the store."""
        path = self.file(f"{name}.csv", lambda: compute().to_csv(index=False, float_format="%.6g", lineterminator="\n"))
        return _read(path)

    def file(self, name: str, compute: Callable[[], str | bytes]) -> Path:
        """The path of one of this notebook's results: written if computing, and checked against its record."""
        name = name if "/" in name else f"{self.notebook[:2]}_{name}"
        if self.computing:
            write_atomically(self.results / name, compute())
            self._spend(time.process_time() - self._clock)
            self.record["files"][name] = file_digest(self.results / name)
            write_atomically(self.record_path, json.dumps(self.record, indent=1) + "\n")
        return self._checked(name, self.record)

    def borrow(self, name: str) -> pd.DataFrame:
        """Another notebook's raw result, such as "11_comparison"."""
        records = sorted((self.results / "provenance").glob(f"{name[:2]}_*.json"))
        if not records:
            raise InputError(f"{self.notebook} needs the results of notebook {name[:2]}: run that first")
        path = self._checked(f"{name}.csv", json.loads(records[0].read_text(encoding="utf-8")))
        return _read(path)

    def _checked(self, name: str, record: dict[str, Any]) -> Path:
        path = self.results / name
        if not path.is_file() or file_digest(path) != record["files"].get(name):
            raise InputError(f"results/{name} is missing, or is not the file that was computed: compute it again")
        return path

    def show(self, name: str, item: Figure | pd.DataFrame, digits: int = 3) -> pd.DataFrame | None:
        """Save a figure as PNG and PDF, or a table as CSV and LaTeX. A table is returned for display."""
        stem = None if self.out is None else self.out / "figures" / f"{self.notebook[:2]}_{name}"
        if isinstance(item, Figure):
            if stem:
                save_figure(item, stem)
            return None
        rounded = item.round(digits)
        if stem:
            save_table(rounded, stem)
        return rounded.astype(object).fillna("") if rounded.isna().any(axis=None) else rounded


def _refuse_unknown(namespace: dict[str, Any], known: Iterable[str]) -> None:
    """papermill only warns of a misspelt parameter, so its injected cell is read back from the kernel's history."""
    for source in (cell for cell in namespace.get("In", []) if cell.startswith("# Parameters\n")):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id not in known:
                raise InputError(f"unknown parameter {node.id!r}: this notebook takes {', '.join(known)}")


def open_run(notebook: str, namespace: dict[str, Any], extra: Iterable[str] = ()) -> Run:
    """Check the parameters in a notebook's `globals()`, beside which it may take `extra` ones of its own."""
    _refuse_unknown(namespace, [*PARAMETERS, *extra])
    profile, mode, out, data, jobs, scheduler, force = (namespace[name] for name in PARAMETERS)
    if profile not in PROFILES:
        raise InputError(f"unknown profile {profile!r}: choose from {', '.join(PROFILES)}")
    if mode not in ("compute", "render"):
        raise InputError(f"mode must be compute or render, not {mode!r}")
    if str(force).lower() not in ("true", "false"):
        raise InputError(f"force must be True or False, not {force!r}")
    # JupyterLab starts a kernel in the notebook's folder, and the commands are run one above it.
    here = Path.cwd()
    home = here.parent if here.name == "notebooks" and (here / f"{notebook}.ipynb").is_file() else here
    os.environ.setdefault("AEGIS_PROGRESS", "1")  # a kernel has no terminal, where the bars would hide
    os.environ["AEGIS_DATA"] = os.environ.get("AEGIS_DATA") or str(home / "data")
    if data:
        os.environ["AEGIS_DATA"] = str(Path(str(data)).expanduser().resolve())
    computing = mode == "compute"
    folder = Path(str(out) or home / "runs" / profile).expanduser().resolve() if out or computing else None
    run = Run(notebook, profile, computing, folder, whole_number("jobs", jobs), scheduler, str(force).lower() == "true")
    if computing:
        run.record = {"profile": profile, "python": platform.python_version(), "versions": versions()}
        run.record |= {"hardware": hardware(), "core_seconds": 0.0, "data": {}, "code": {}, "files": {}}
    elif run.record_path.is_file():
        run.record = json.loads(run.record_path.read_text(encoding="utf-8"))
        run.profile = run.record["profile"]
    else:
        raise InputError(f"there are no results of {notebook} in {run.results}: compute them first")
    use_style()
    return run
