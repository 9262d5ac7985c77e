"""What an alert says beside its score: the likeliest family, and the features that raised the score most."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from torch import Tensor

from aegislib.detectors.naming import naming_tree
from aegislib.detectors.trees import Trees
from aegislib.flows.counts import KINDS
from aegislib.flows.parsing import PROTOCOLS
from aegislib.flows.schema import Schema

TEXT = pa.large_string()
MOST_FEATURES = 3
LEAST_SHARE = 0.2  # of the first feature's credit, that another needs to be named
DAMAGED = "a measurement is missing, infinite or negative"
UNEXPLAINED = "the score is above the threshold"
SIDES = {"fwd": "sent", "bwd": "in the reply"}
TIMES = {"duration": "duration", "iat_max": "longest gap", "iat_mean": "mean gap", "iat_std": "spread of gaps"}
WORDS = {kind: f"recent {words}" for kind, (_, _, words) in KINDS.items()} | TIMES
WORDS |= {"down_up_ratio": "reply packets for each one sent", "non_tcp_bwd_bytes": "reply bytes that are not TCP's"}
WORDS |= {"length_max": "largest packet", "length_min": "smallest packet", "length_std": "spread of packet sizes"}
WORDS |= dict.fromkeys(["length_mean", "segment_mean", "packet_size_mean"], "mean packet size")
WORDS |= {"length_variance": "variance of packet sizes", "byte_share": "share of bytes", "rst_flags": "resets"}
WORDS |= {"psh_flags": "PSH flags", "urg_flags": "URG flags"}
PROTOCOL_NAMES = {number: name.upper() for name, number in PROTOCOLS.items()}


def _words(name: str) -> str:
    side, _, rest = name.partition("_")
    return f"{_words(rest)} {SIDES[side]}" if side in SIDES else WORDS.get(name, name.replace("_", " "))


def _rounded(values: np.ndarray) -> np.ndarray:
    """Whole numbers under 100,000 stay, and others keep three digits."""
    values = values.astype(float)
    unit = 10 ** np.floor(np.log10(np.abs(values) + 1e-30) - 2)
    return np.where((values % 1 == 0) & (values < 1e5), values, np.rint(values / unit) * unit).astype(np.float32)


def _shown(name: str, value: float) -> str:
    if name == "protocol":
        return PROTOCOL_NAMES.get(int(value), "other")
    if name in TIMES:
        return f"{value / 1e3:.3g} ms" if 0 < value < 1e5 else f"{_shown('', value / 1e6)} s"
    return f"{float(f'{value:.5g}'):,.0f}" if abs(value) >= 100 else f"{value:.3g}"


@lru_cache(maxsize=1 << 16)
def _phrase(name: str, value: float, usual: float, of_flows: bool) -> str:
    shown, typical = (_shown(name if of_flows else "", each) for each in (value, usual))
    return f"{_words(name) if of_flows else name} {shown}" + (f" (usually {typical})" if typical != shown else "")


@dataclass(frozen=True)
class Explainer:
    """usual: (features,), the benign flows' medians. tree: its value is the place of a row's family in `families`."""

    schema: Schema
    usual: Tensor
    families: list[str]
    tree: Trees

    @classmethod
    def fitted(cls, schema: Schema, benign: Tensor, attacks: Tensor, family: pd.Series, flows: np.ndarray) -> Self:
        """benign, attacks: features. family, flows: each attack row's family, and the flows that it stands for."""
        numbers, names = pd.factorize(family.astype("str"), sort=True)
        return cls(schema, benign.median(0).values, names.tolist(), naming_tree(attacks, numbers, flows))

    @cached_property
    def _family_names(self) -> pa.Array:
        return pa.array(self.families, TEXT)

    @cached_property
    def _usual_values(self) -> list[float]:
        return _rounded(self.usual.numpy()).tolist()

    def family(self, x: Tensor) -> pa.Array:
        """(n, features) -> the likeliest family of each, if it is an attack."""
        return self._family_names.take(self.tree.total(x).numpy().astype(int))

    def reason(self, x: Tensor, credit: Tensor) -> pa.Array:
        """x, credit: (n, features) -> a phrase for each row, such as "packets sent 1 (usually 6); duration 0 s"."""
        gains, places = (each.numpy() for each in credit.topk(min(MOST_FEATURES, x.shape[1]), 1))
        values = _rounded(x.numpy()[np.arange(len(x))[:, None], places])
        keys = np.where(gains > LEAST_SHARE * gains[:, :1], places << 32 | values.view(np.uint32), -1)
        codes, distinct = pd.factorize(keys.ravel())
        names, of_flows = self.schema.feature_names, self.schema.meter.of_flows
        pairs = zip((distinct >> 32).tolist(), distinct.astype(np.uint32).view(np.float32).tolist(), strict=True)
        phrases = [_phrase(names[k], value, self._usual_values[k], of_flows) if k >= 0 else None for k, value in pairs]
        if len(x) == 1:  # as below, without Arrow's cost for each call
            return pa.array(["; ".join(filter(None, phrases)) or UNEXPLAINED], TEXT)
        texts = pa.array(phrases, TEXT)
        first, *later = (texts.take(np.ascontiguousarray(each)) for each in codes.reshape(keys.shape).T)
        return pc.binary_join_element_wise(
            first.fill_null(UNEXPLAINED), *later, pa.scalar("; ", TEXT), null_handling="skip"
        )

    def stored(self) -> tuple[list[str], dict[str, Tensor]]:
        tensors = {f"families/{name}": tensor.contiguous() for name, tensor in self.tree.nodes.items()}
        return self.families, tensors | {"usual": self.usual}

    @classmethod
    def restored(cls, schema: Schema, families: list[str], tensors: dict[str, Any]) -> Self:
        nodes = {name.partition("/")[2]: each for name, each in tensors.items() if name.startswith("families/")}
        return cls(schema, tensors["usual"], families, Trees(nodes, logistic=False))
