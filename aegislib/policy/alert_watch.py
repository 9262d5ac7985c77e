"""What `aegis score` says beside its answers: a warning when alerts far outrun the cap, and a summary by source."""

import math
import time

import numpy as np
import pandas as pd

from aegislib.files import as_text
from aegislib.flows.table import log
from aegislib.policy.summary import percent

FAR_ABOVE = 5  # times the cap
FEWEST_ALERTS = 20
FEWEST_FLOWS = 1_000  # over which the rate is taken, once there are that many
QUIET_SECONDS = 60  # between warnings
LISTED_SOURCES = 10
KEPT_SOURCES = 50_000


class RateWatch:
    """Watches the share of the latest flows that alert."""

    def __init__(self, max_fpr: float) -> None:
        self._cap, self._limit = max_fpr, min(FAR_ABOVE * max_fpr, (1 + max_fpr) / 2)
        self._flows = max(FEWEST_FLOWS, math.ceil(FEWEST_ALERTS / max_fpr))
        self._latest, self._seen, self._warned = np.zeros(0, np.int64), 0, -math.inf

    def add(self, answers: pd.DataFrame) -> None:
        new = self._seen + np.flatnonzero(answers["alert"].to_numpy())
        places = np.concatenate([self._latest, new])  # in the whole input, of recent alerts
        counts = (np.arange(len(places)) + 1 - places.searchsorted(places - self._flows, "right"))[len(self._latest) :]
        spans = np.minimum(new + 1, self._flows)
        self._seen += len(answers)
        self._latest = places[places >= self._seen - self._flows]
        rates = np.where(counts >= FEWEST_ALERTS, counts / spans, 0)
        if rates.max(initial=0) > self._limit and time.monotonic() > self._warned + QUIET_SECONDS:
            over, self._warned = np.flatnonzero(rates > self._limit), time.monotonic()
            worst = over[spans[over].argmax()]  # the first with as many flows behind it as any
            at = new[worst] - self._seen + len(answers)
            log.warning(
                f"{answers['source'].iat[at]}: {rates[worst]:.0%} of the {spans[worst]:,} flows up to row "
                f"{answers.index[at]:,} alert, far above the cap of {percent(self._cap)}: an attack is on, or the "
                "traffic is unlike the policy's and needs `aegis calibrate`"
            )


class Totals:
    """Counts flows, and alerts by source address and family. Past KEPT_SOURCES, the quietest are forgotten."""

    def __init__(self) -> None:
        self.flows = self.alerts = self.repaired = 0
        self._sources = pd.DataFrame({"src_ip": [], "family": [], "count": []}).astype({"count": int})
        self._forgot = False

    def add(self, answers: pd.DataFrame) -> None:
        self.flows += len(answers)
        self.alerts += int(answers["alert"].sum())
        self.repaired += int(answers["repaired"].sum())
        if "src_ip" in answers and len(alerts := answers.loc[answers["alert"] == 1, ["src_ip", "family"]]):
            alerts = alerts.assign(src_ip=as_text(alerts["src_ip"], guarded=False), count=1)
            both = pd.concat([self._sources, alerts]) if len(self._sources) else alerts
            self._sources = both.groupby(["src_ip", "family"], as_index=False, sort=False)["count"].sum()
            if len(self._sources) > KEPT_SOURCES:
                self._sources, self._forgot = self._sources.nlargest(KEPT_SOURCES // 2, "count"), True

    def text(self, where: str, policy: str) -> str:
        damaged = f"; {self.repaired:,} of them lack a usable measurement" if self.repaired else ""
        lines = [f"{self.alerts:,} alerts among {self.flows:,} flows are {where}{damaged}", f"The policy is {policy}."]
        by_source = self._sources.sort_values(["count", "family"], ascending=[False, True]).groupby("src_ip")
        sources = by_source.agg(alerts=("count", "sum"), family=("family", "first"))
        if len(sources):
            some = "too many to count exactly" if self._forgot else f"{len(sources):,}"
            lines.append(f"Source addresses with alerts: {some}. These have the most:")
        for address, alerts, family in sources.nlargest(LISTED_SOURCES, "alerts").itertuples():
            lines.append(f"  {address[:45]!r:<42}{alerts:>12,}" + (f"  mostly {family[:60]!r}" if family else ""))
        return "\n".join(lines)
