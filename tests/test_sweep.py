import os
import signal
import subprocess
import sys
import time
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest
import torch
from distributed import LocalCluster
from sweep_cells import cell

from aegislib import catalog
from aegislib.study import fingerprint
from aegislib.study.fingerprint import cell_key, code_fingerprint
from aegislib.study.store import Store
from aegislib.study.sweep import grid, run_cells, seed_blocks

CELLS = grid(method=["jade", "pso", "aapo"], block=seed_blocks(12, 4))


def table(stored):
    return pd.concat(each.value for each in stored)


@pytest.fixture(scope="module")
def serial(tmp_path_factory):
    return table(run_cells(cell, CELLS, Store(tmp_path_factory.mktemp("serial")), jobs=1))


@pytest.fixture
def gate(tmp_path, monkeypatch):
    (folder := tmp_path / "gate").mkdir()
    monkeypatch.setenv("SWEEP_GATE", str(folder))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent))
    return folder


def held_process(gate):
    """The id of a process that is waiting in the middle of a cell."""
    deadline = time.monotonic() + 120
    while not (held := list(gate.glob("pso-*"))):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return int(held[0].name.rpartition("-")[2])


def test_splitting_and_extending_change_no_seed(serial, tmp_path):
    short = table(run_cells(cell, grid(method="pso", block=seed_blocks(5, 4)), Store(tmp_path), jobs=1))
    assert short.equals(serial[12:20])
    assert table(run_cells(cell, CELLS, Store(tmp_path), jobs=2)).equals(serial)


def test_a_truncated_cell_is_computed_again_and_no_other(serial, gate, tmp_path):
    (gate / "open").touch()
    store = Store(tmp_path / "store")
    run_cells(cell, CELLS, store, jobs=1)
    for marker in gate.glob("*-*"):
        marker.unlink()
    victim = next(store.folder.iterdir())
    victim.write_bytes(victim.read_bytes()[:-40])
    assert table(run_cells(cell, CELLS, store, jobs=1)).equals(serial)
    assert len(list(gate.glob("*-*"))) == 1


def test_a_killed_sweep_resumes(serial, gate, tmp_path):
    code = (
        "import pathlib, sys, test_sweep as t\nt.run_cells(t.cell, t.CELLS, t.Store(pathlib.Path(sys.argv[1])), jobs=1)"
    )
    with subprocess.Popen([sys.executable, "-c", code, tmp_path / "store"]) as sweep:
        assert held_process(gate) == sweep.pid
        sweep.kill()
    (gate / "open").touch()
    assert table(run_cells(cell, CELLS, Store(tmp_path / "store"), jobs=1)).equals(serial)
    assert len(list(gate.glob("jade-*"))) == 3


def test_dask_survives_losing_a_worker(serial, gate, tmp_path):
    local = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(**local) as cluster, ThreadPoolExecutor() as background:
        sweep = background.submit(
            run_cells, cell, CELLS, Store(tmp_path / "store"), scheduler=cluster.scheduler_address
        )
        victim = held_process(gate)
        assert victim != os.getpid()
        os.kill(victim, signal.SIGKILL)
        (gate / "open").touch()
        assert table(sweep.result(timeout=120)).equals(serial)
    assert len(list(gate.glob("*-*"))) > len(CELLS)


def test_the_key_follows_helpers_constants_settings_and_data(monkeypatch):
    def defined(limit=1, helper="x + LIMIT", comment=""):
        exec(
            f"LIMIT = {limit}\n{comment}\ndef helper(x): return {helper}\ndef cell(x): return [helper(x) for _ in 'a']",
            names := {"__name__": "notebook"},
        )
        return code_fingerprint(names["cell"])

    assert defined() == defined(comment="# moved\n\n")
    assert len({defined(), defined(limit=2), defined(helper="x - LIMIT")}) == 3
    settings = {"dataset": "mnist", "weights": {"a": torch.ones(3)}}
    before = cell_key("", settings)
    assert (
        before
        == cell_key("", settings | {"weights": {"a": torch.ones(3)}})
        != cell_key("", settings | {"weights": {"a": torch.zeros(3)}})
    )
    with monkeypatch.context() as patch:
        patch.setattr(fingerprint, "best_device", lambda: torch.device("cuda"))
        assert cell_key("", settings) != before
    monkeypatch.setattr(catalog, "checksum", lambda name: "other bytes")
    assert cell_key("", settings) != before


PRELUDE = """import abc, dataclasses, enum, functools, typing, torch
from aegislib.images.ball import Ball
from aegislib.images.classifier import digit_network
"""
DEPENDENCIES = {
    "a method": "class A:\n def f(self): return {}\nused = A",
    "a base's property": "class A(abc.ABC):\n @property\n def f(self): return {}\nclass B(A): pass\nused = B()",
    "a dataclass's default": "@dataclasses.dataclass\nclass A:\n size: int = {}\nused = A",
    "a named tuple": "class A(typing.NamedTuple):\n size: int = {}\nused = A",
    "a partial argument": "used = functools.partial(pow, exp={})",
    "a cached helper": "@functools.lru_cache\ndef used(): return {}",
    "a decorated helper": "@torch.no_grad()\ndef used(): return {}",
    "a network's weights": "used = digit_network(seed={})",
    "a network's settings": "used = torch.nn.Sequential(torch.nn.Softmax({}))",
    "a bound method": "used = Ball({}).around",
    "a helper in a set": "def f(): return {}\nused = set([f, 'a', 'b'])",
    "the order of a dictionary": "used = dict.fromkeys('abab'[{}:])",
}


@pytest.mark.parametrize("source", DEPENDENCIES.values(), ids=DEPENDENCIES)
def test_the_key_follows_whatever_a_cell_names_or_is_given(source, monkeypatch):
    def keys(number):
        monkeypatch.setitem(sys.modules, "notebook", notebook := types.ModuleType("notebook"))
        exec(f"{PRELUDE}{source.format(number)}\ndef cell(): return used", vars(notebook))
        return code_fingerprint(notebook.cell), cell_key("", {"given": notebook.used})

    assert keys(1) == keys(1) and not {*keys(1)} & {*keys(2)}


def test_stored_weights_give_the_next_cell_the_same_key_each_time(tmp_path):
    def weights():
        return {name: torch.zeros(1) for name in "abcdefghij"}

    served = [run_cells(weights, [{}], Store(tmp_path))[0].value for _ in range(5)]
    assert len({cell_key("code", {"weights": each}) for each in served}) == 1


def test_a_cell_that_cannot_be_fingerprinted_is_refused():
    rows = (k for k in range(3))
    with pytest.raises(TypeError, match="generator, which cannot be fingerprinted"):
        code_fingerprint(lambda: next(rows))


def test_the_key_follows_library_code_that_is_only_reached_through_imports(monkeypatch):
    before, read = code_fingerprint(cell), fingerprint._module

    def with_change(changed):
        monkeypatch.setattr(
            fingerprint, "_module", lambda name: (read(name)[0] + "x" * (name == changed), read(name)[1])
        )
        return code_fingerprint(cell)

    assert with_change("aegislib.search.operators") != before == with_change("aegislib.images.pgd")
