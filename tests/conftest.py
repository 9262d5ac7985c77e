import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import aegislib
from aegislib.flows.formats import column_tables
from aegislib.images.mnist import load_digits
from aegislib.images.training import train_digits
from aegislib.policy.report import save_with_report


def pytest_collection_modifyitems(config, items):
    """Without a CUDA device the `gpu` tests are deselected, so that only real-data tests ever skip."""
    if not torch.cuda.is_available():
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("gpu")])
        items[:] = [item for item in items if not item.get_closest_marker("gpu")]


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("AEGIS_DATA"):
        pytest.skip("AEGIS_DATA is not set")
    return Path(os.environ["AEGIS_DATA"])


@pytest.fixture(scope="session")
def digits():
    return load_digits("mnist-5k")


@pytest.fixture(scope="session")
def network(digits):
    return train_digits(digits.train, epochs=6)


@pytest.fixture(scope="session")
def flows():
    return aegislib.simulate_flows(3000)


@pytest.fixture(scope="session")
def as_written(flows):
    """The simulated flows under the corrected CICFlowMeter's own column names."""
    names = {column.name: column.spellings[0] for column in column_tables()["cicflowmeter"]}
    return flows.drop(columns=["source", "meter"]).rename(columns=names)


@pytest.fixture(scope="session")
def policy(flows):
    return aegislib.tune(flows, queries=200)


@pytest.fixture
def saved(policy, tmp_path):
    save_with_report(policy, tmp_path / "policy")
    return tmp_path / "policy"


@pytest.fixture(scope="session")
def scan_log():
    """Two hours of simulated benign flows, and among them a scan whose flows are copies of benign ones."""
    draws = np.random.default_rng(0)
    benign = aegislib.simulate_flows(6000).query("label == 'BENIGN'")
    scan = benign.sample(1500, random_state=0).assign(label="Scan", src_ip="203.0.113.7", dst_port=np.arange(1500.0))
    hosts = [f"192.0.2.{k}" for k in draws.integers(200, size=len(benign))]
    log = pd.concat([benign.assign(src_ip=hosts), scan])
    seconds = pd.to_timedelta(draws.integers(7200, size=len(log)), unit="s")
    return log.assign(timestamp=pd.Timestamp("2024-01-01") + seconds).sort_values("timestamp", ignore_index=True)


@pytest.fixture(scope="session")
def context_policy(scan_log):
    return aegislib.tune(scan_log, context=True, queries=16, thorough=False)
