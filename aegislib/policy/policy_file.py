"""The saved policy: one safetensors file of plain tensors, described by JSON in its header. Never a pickle."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from aegislib.detectors.detector import Detector
from aegislib.detectors.ensemble import Ensemble
from aegislib.detectors.heads import Heads
from aegislib.detectors.user_model import user_members
from aegislib.errors import InputError, NotSaved
from aegislib.files import PathLike, write_all
from aegislib.flows.context import Context
from aegislib.flows.counts import Counts
from aegislib.flows.formats import Dialect
from aegislib.flows.meters import METERS
from aegislib.flows.schema import LARGEST, Schema
from aegislib.flows.windows import NAMES, HostSeconds
from aegislib.policy.policy import Policy
from aegislib.policy.reasons import Explainer
from aegislib.threats.box import Box
from aegislib.threats.edits import Edits
from aegislib.threats.threat import Threat
from aegislib.threats.window_edits import WindowEdits

FILE_NAME = "policy.safetensors"
FORMAT_VERSION = 2
THREATS: dict[str, type[Threat]] = {Edits.kind: Edits, WindowEdits.kind: WindowEdits, Box.kind: Box}
CONTEXTS: dict[str, Callable[..., Context]] = {Counts.kind: Counts, HostSeconds.kind: HostSeconds}
DETECTORS: dict[str, type[Detector]] = {Heads.kind: Heads, Ensemble.kind: Ensemble}


def _digest(description: str, tensors: dict[str, Tensor]) -> str:
    return hashlib.sha256(description.encode() + safetensors.torch.save(tensors)).hexdigest()


def policy_bytes(policy: Policy) -> bytes:
    schema = policy.threat.schema
    (threat, threat_tensors), (detector, detector_tensors) = policy.threat.stored(), policy.detector.stored()
    families, explainer_tensors = policy.explainer.stored() if policy.explainer else (None, {})
    tensors = threat_tensors | detector_tensors | explainer_tensors
    description = json.dumps(
        {
            "version": FORMAT_VERSION,
            "meter": schema.meter.name,
            "columns": schema.columns,
            "optional": schema.optional,
            "features": schema.feature_names,
            "threat": {"kind": policy.threat.kind} | threat,
            "detector": {"kind": policy.detector.kind} | detector,
            "context": {"kind": schema.context.kind} | schema.context.stored(),
            "families": families,
            "max_fpr": policy.max_fpr,
            "dialect": asdict(policy.dialect),
            "benign": policy.benign,
            "ignore": policy.ignore,
            "metrics": policy.metrics,
        }
    )
    metadata = {"aegislib": description, "sha256": _digest(description, tensors)}
    return safetensors.torch.save(tensors, metadata)


def save_policy(policy: Policy, folder: PathLike, beside: Mapping[str, bytes | str] | None = None) -> None:
    """beside: other files for the folder, by name. All are written, or none."""
    folder, verdict = Path(folder).expanduser(), policy.metrics.get("verdict", {})
    if verdict.get("no_better_than_chance") and "recalibration" not in policy.metrics and (folder / FILE_NAME).exists():
        raise NotSaved(f"the new detector is no better than chance, so the earlier one in {folder} is kept")
    write_all({folder / name: content for name, content in {FILE_NAME: policy_bytes(policy), **(beside or {})}.items()})


def _from_format_1(described: dict[str, Any]) -> dict[str, Any]:
    """Its detector is an ensemble, and its edits are those of the `add` attacker. It knew nothing of the clock."""
    old = described["threat"]
    edits = {"kind": Edits.kind, "budget": old | {"reshape": 1}, "clock": {"tick": 1, "longest": LARGEST}}
    detector = {"kind": Ensemble.kind, "members": described["members"], "threshold": described["threshold"]}
    threat = {"kind": Box.kind} | old if "eps" in old else edits
    described = described | {"threat": threat, "detector": detector, "optional": ["protocol"], "families": None}
    if described["windows"]:
        threat["kind"] = WindowEdits.kind
        return described | {"context": {"kind": HostSeconds.kind}, "features": list(NAMES)}
    return described | {"context": {"kind": Counts.kind}}


def _read(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    if not path.is_file():
        raise InputError(f"there is no policy at {path}: make one with `aegis tune`")
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata, tensors = file.metadata() or {}, {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        described = json.loads(metadata["aegislib"])
        version, intact = described["version"], metadata["sha256"] == _digest(metadata["aegislib"], tensors)
    except OSError, KeyError, ValueError, safetensors.SafetensorError:
        version, intact = FORMAT_VERSION, False
    if version not in (1, FORMAT_VERSION):
        raise InputError(
            f"{path} has format version {version}, and this aegislib reads up to {FORMAT_VERSION}: upgrade it"
        )
    if not intact:
        raise InputError(f"{path} is damaged, or is not a policy")
    return _from_format_1(described) if version == 1 else described, tensors


def policy_path(folder: PathLike) -> Path:
    """folder: the policy's folder, or its file."""
    path = Path(folder).expanduser()
    return path if path.is_file() else path / FILE_NAME


def load_policy(folder: PathLike, models: Any = None) -> Policy:
    """Open a saved policy. If it was tuned over your own models, pass the same `models` again."""
    path = policy_path(folder)
    described, tensors = _read(path)
    context = CONTEXTS[described["context"].pop("kind")](**described["context"])
    schema = Schema(METERS[described["meter"]], tuple(described["columns"]), tuple(described["optional"]), context)
    if schema.feature_names != described["features"]:
        raise InputError(f"{path} lists features that this aegislib does not compute")
    supplied = {} if models is None else user_members(models, schema.feature_names, described["benign"])
    detector, threat, dialect = described["detector"], described["threat"], described["dialect"]
    return Policy(
        DETECTORS[detector["kind"]].restored(detector, tensors, supplied),
        THREATS[threat["kind"]].restored(schema, threat, tensors),
        described["max_fpr"],
        Dialect(**dialect | {"columns": tuple(map(tuple, dialect["columns"]))}),
        described["benign"],
        described["ignore"],
        described["metrics"],
        described["families"] and Explainer.restored(schema, described["families"], tensors),
    )
