"""Timing every command and public function in a fresh process, at two sizes, and the commands on a busy machine."""

import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import psutil

import aegislib
from aegislib.files import shipped
from aegislib.flows.simulator import simulate_flows
from aegislib.search.driver import METHODS


class Call(NamedTuple):
    """code: a command, or Python, with the size as `n`. size: the smaller one, or 0. setup: Python, not timed."""

    code: str
    size: int = 0
    unit: str = "flows"
    setup: str = ""

    @property
    def name(self) -> str:
        if self.code.startswith("aegis "):
            return " ".join(word for word in self.code.split() if re.fullmatch(r"[a-z]+|--help|--context", word))
        return ", ".join([re.sub(r"\(.*?\)(?=\.)|\(.*", "", self.code), *re.findall(r"method='(\w+)'", self.code)])


FLOWS, POLICY = "flows = pd.read_parquet(f'{n}.parquet'); ", "policy = load_policy('policy-20000')"
IMAGES = """from aegislib.study.digit_networks import digits
x, y = digits('mnist', 'test', n)
model = load_classifier(WEIGHTS).to(x.device)"""
TABLE = "from sklearn.datasets import make_classification; x, y = make_classification(n, 30, random_state=0); "
FITTED = "model = CertifiedBoosting(0.1).fit(x[:10_000], y[:10_000])"
SPHERE = "from aegislib.search.functions import sphere; box = [-5] * 20, [9] * 20"
DETECTOR = "def score(flows):\n    return (flows['duration'] < 1e5) * 1.0\n"
COMMANDS = [
    Call("aegis tune {n}.csv --out policy-{n}", 20_000),
    Call("aegis score policy-20000 {n}.csv --out alerts.csv", 100_000),
    Call("aegis evaluate policy-20000 {n}.csv", 100_000),
    Call("aegis calibrate policy-20000 benign-{n}.csv", 100_000),
    Call("aegis audit detector:score {n}.csv --out audit-{n}", 20_000),
]
CALLS = [
    Call("simulate_flows(n)", 100_000),
    Call("compare(table, higher_is_better=True)", 50, "blocks of 10 methods", "table = torch.rand(n, 10).numpy()"),
    *COMMANDS,
    Call("aegis tune {n}.csv --context --out context-{n}", 20_000),
    Call("aegis verify {committed}"),
    Call("aegis data verify"),
    Call("aegis --help"),
    Call("read_flows(f'{n}.csv')", 100_000),
    Call("flow_features(flows)", 100_000, setup=FLOWS),
    Call("tune(flows, thorough=False)", 20_000, setup=FLOWS),
    Call("audit(score, flows, thorough=False)", 20_000, setup=FLOWS + "from detector import score"),
    Call("policy.score(flows)", 100_000, setup=FLOWS + POLICY),
    Call("evaluate(policy, flows)", 100_000, setup=FLOWS + POLICY),
    Call("calibrate(policy, flows)", 100_000, setup=FLOWS + POLICY),
    Call("load_policy('policy-20000')"),
    Call("policy.save('copy')", setup=POLICY),
    Call("CertifiedBoosting(0.1).fit(x, y)", 10_000, "rows of 30 features", TABLE),
    Call("model.certify(x, y)", 10_000, "rows of 30 features", TABLE + FITTED),
    Call("load_classifier(WEIGHTS)"),
    Call("pgd(model, x, y, eps=0.1)", 500, "images", IMAGES),
    Call("tune_thresholds(model, x, y, eps=0.1)", 500, "images", IMAGES),
    *(
        Call(f"minimize(sphere, *box, method={m!r}, evaluations=n, runs=4)", 5_000, "evaluations", SPHERE)
        for m in METHODS
    ),
]
SCRIPT = """import time, pandas as pd, torch
n, WEIGHTS = {n}, {weights!r}
from aegislib import {names}
{setup}
started = time.perf_counter()
{code}
print(time.perf_counter() - started)"""


def _watched(arguments: Sequence[str], folder: str) -> tuple[str, float, float]:
    """A Python process's output, seconds and peak GB, its children included."""
    with tempfile.TemporaryFile("w+") as output:
        started, peak = time.perf_counter(), 0
        process = psutil.Popen([sys.executable, *arguments], cwd=folder, stdout=output, stderr=subprocess.STDOUT)
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, sum(each.memory_info().rss for each in [process, *process.children(True)]))
            time.sleep(0.05)
        seconds = time.perf_counter() - started
        output.seek(0)
        if process.returncode:
            raise RuntimeError(output.read())
        return output.read(), seconds, peak / 1e9


def _timed(call: Call, n: int, folder: str) -> dict[str, Any]:
    committed = shipped("results").parent
    if call.code.startswith("aegis "):
        words = [word.format(n=n, committed=committed) for word in call.code.split()[1:]]
        (_, seconds, peak), inside = _watched(["-m", "aegislib", *words], folder), np.nan
    else:
        names = ", ".join(set(re.findall(r"\w+", f"{call.code} {call.setup}")) & set(aegislib.__all__))
        weights = str(committed / "results/models/mnist-best.safetensors")
        script = SCRIPT.format(n=n, weights=weights, names=names, setup=call.setup, code=call.code)
        output, seconds, peak = _watched(["-c", script], folder)
        inside = float(output.split()[-1])
    return {"entry point": call.name, "call": inside, "process": seconds, "GB": peak}


@contextmanager
def _inputs(sizes: set[int]) -> Iterator[str]:
    """A folder of simulated flows of these sizes."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "detector.py").write_text(DETECTOR, encoding="utf-8")
        for seed, n in enumerate(sorted(sizes)):
            flows = simulate_flows(n, seed)
            flows.to_parquet(Path(folder, f"{n}.parquet"))
            flows.to_csv(Path(folder, f"{n}.csv"), index=False)
            flows[flows["label"] == "BENIGN"].to_csv(Path(folder, f"benign-{n}.csv"), index=False)
        yield folder


def at_two_sizes(calls: Sequence[Call]) -> pd.DataFrame:
    """Each call once at its size, and once at ten times that. Later calls use the first one's policy."""
    table = []
    with _inputs(
        {call.size * k for call in calls for k in (1, 10) if re.search("{n}", call.code + call.setup)}
    ) as folder:
        for call in calls:
            size = f"{call.size:,} {call.unit}" if call.size else "-"
            for scale, n in {"small": call.size, "large": 10 * call.size}.items() if call.size else [("small", 0)]:
                table.append(_timed(call, n, folder) | {"small size": size, "scale": scale})
    return pd.DataFrame(table)


def quiet_and_busy(calls: Sequence[Call]) -> pd.DataFrame:
    """Each command's seconds alone, and beside one spinning process for each core."""
    with _inputs({call.size for call in calls}) as folder:
        quiet = [_timed(call, call.size, folder)["process"] for call in calls]
        spinning = [subprocess.Popen([sys.executable, "-c", "while 1: 0"]) for _ in range(psutil.cpu_count())]
        try:
            busy = [_timed(call, call.size, folder)["process"] for call in calls]
        finally:
            for process in spinning:
                process.kill()
                process.wait()
    return pd.DataFrame({"command": [call.name for call in calls], "quiet": quiet, "busy": busy})
