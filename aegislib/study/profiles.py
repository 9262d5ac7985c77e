"""The three sizes at which the study runs, and the data of each. A profile never swaps in other data."""

from functools import lru_cache
from typing import NamedTuple

import pandas as pd

from aegislib import catalog
from aegislib.flows.reading import read_flows
from aegislib.flows.simulator import simulate_flows


class Profile(NamedTuple):
    """flows: the datasets of the papers' studies. more_flows: others that `aegis tune` is measured on."""

    digits: str
    flows: tuple[str, ...]
    more_flows: tuple[str, ...] = ()

    @property
    def games(self) -> tuple[str, ...]:
        """The datasets of the BRC study. The last is its multi-stage trace."""
        return self.flows + tuple(name for name in self.more_flows if name == "iot23-sample")


MORE_FLOWS = ("nf-unsw-sample", "nf-botiot-sample", "iot23-sample", "zeek-days")
WHOLE_LOGS = ("simulated", "zeek-days", "iot23-sample", "ctu13-sample", "ctu13")  # in which flows can be counted
PROFILES = {
    "quick": Profile("mnist-5k", ("simulated",)),
    "standard": Profile("mnist", ("cicids2017-sample", "ctu13-sample", "unsw-nb15"), MORE_FLOWS),
    "paper": Profile("mnist", ("cicids2017", "ctu13", "unsw-nb15"), MORE_FLOWS),
}
TITLES = {
    "mnist": "MNIST",
    "mnist-5k": "MNIST (5,000 digits)",
    "simulated": "simulated traffic",
    "cicids2017-sample": "CICIDS2017 sample",
    "cicids2017": "CICIDS2017",
    "ctu13-sample": "CTU-13 sample",
    "ctu13": "CTU-13",
    "unsw-nb15": "UNSW-NB15",
    "nf-unsw-sample": "NF-UNSW sample",
    "nf-botiot-sample": "NF-BoT-IoT sample",
    "iot23-sample": "IoT-23 sample",
    "zeek-days": "Zeek days",
    "darpa-e3": "DARPA E3",
}


@lru_cache(maxsize=3)
def load_flows(dataset: str) -> pd.DataFrame:
    """A flow dataset by name, checked against its checksums. Callers share it, and must not change it."""
    return simulate_flows(6_000) if dataset == "simulated" else read_flows(*catalog.files(dataset))
