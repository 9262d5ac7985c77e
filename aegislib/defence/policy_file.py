"""The saved policy: one safetensors file of plain tensors, described by JSON in its header. Never a pickle."""

import hashlib
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from aegislib.attacks.threats import Box, Budget, Edits, Schema, Threat
from aegislib.data.formats import METERS, Dialect
from aegislib.defence.policy import Policy
from aegislib.errors import InputError
from aegislib.files import PathLike, write_atomically
from aegislib.models.ensemble import Detector, Member, Sharpened
from aegislib.models.families import FamilyNetwork
from aegislib.models.foreign import foreign_members
from aegislib.models.perceptron import Perceptron
from aegislib.models.trees import Trees

FILE_NAME = "policy.safetensors"
FORMAT_VERSION = 1


def _digest(description: str, tensors: dict[str, Tensor]) -> str:
    return hashlib.sha256(description.encode() + safetensors.torch.save(tensors)).hexdigest()


def _stored(member: Member) -> tuple[str, dict[str, Tensor]]:
    if isinstance(member, Trees):
        return "logit trees" if member.logistic else "probability trees", member.nodes
    if isinstance(member, FamilyNetwork):
        return "family network", member.state_dict()
    return ("perceptron", member.state_dict()) if isinstance(member, Perceptron) else ("foreign", {})


def save_policy(policy: Policy, folder: PathLike) -> None:
    threat, detector = policy.threat, policy.detector
    tensors = {"least": threat.least, "most": threat.most} if isinstance(threat, Box) else {}
    members = []
    for k, (name, member) in enumerate(detector.members.items()):
        member, power = (member.member, member.power) if isinstance(member, Sharpened) else (member, None)
        kind, own = _stored(member)
        members.append({"name": name, "kind": kind, "power": power, "weight": float(detector.weights[k])})
        tensors |= {f"{k}/{part}": tensor.cpu().contiguous() for part, tensor in own.items()}
    description = json.dumps(
        {
            "version": FORMAT_VERSION,
            "meter": threat.schema.meter.name,
            "columns": threat.schema.columns,
            "features": threat.schema.feature_names,
            "threat": {"eps": threat.eps} if isinstance(threat, Box) else asdict(threat.budget),
            "members": members,
            "threshold": detector.threshold,
            "windows": policy.windows,
            "max_fpr": policy.max_fpr,
            "dialect": asdict(policy.dialect),
            "benign": policy.benign,
            "ignore": policy.ignore,
            "metrics": policy.metrics,
        }
    )
    metadata = {"aegislib": description, "sha256": _digest(description, tensors)}
    write_atomically(Path(folder) / FILE_NAME, safetensors.torch.save(tensors, metadata))


def _read(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    if not path.is_file():
        raise InputError(f"there is no policy at {path}: make one with `aegis tune`")
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata, tensors = file.metadata() or {}, {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        described = json.loads(metadata["aegislib"])
        version, intact = described["version"], metadata["sha256"] == _digest(metadata["aegislib"], tensors)
    except (OSError, KeyError, ValueError, safetensors.SafetensorError):
        version, intact = FORMAT_VERSION, False
    if version != FORMAT_VERSION:
        raise InputError(f"{path} has format version {version}, and this aegislib reads {FORMAT_VERSION}: upgrade it")
    if not intact:
        raise InputError(f"{path} is damaged, or is not a policy")
    return described, tensors


def load_policy(folder: PathLike, models: Any = None) -> Policy:
    """Open a saved policy. If it was tuned over your own models, pass the same `models` again."""
    path = Path(folder) if Path(folder).is_file() else Path(folder) / FILE_NAME
    described, tensors = _read(path)
    schema = Schema(METERS[described["meter"]], tuple(described["columns"]))
    if schema.feature_names != described["features"]:
        raise InputError(f"{path} lists features that this aegislib does not compute")
    supplied = {} if models is None else foreign_members(models, schema.feature_names)

    def member(k: int, name: str, kind: str) -> Member:
        own = {part.partition("/")[2]: tensor for part, tensor in tensors.items() if part.startswith(f"{k}/")}
        if kind == "family network":
            return FamilyNetwork.of(own)
        if kind == "perceptron":
            network = Perceptron(len(schema.feature_names))
            network.load_state_dict(own)
            return network
        if kind != "foreign":
            return Trees(own, logistic=kind == "logit trees")
        if name not in supplied:
            raise InputError(
                f"the policy was tuned over your own {name!r}: open it with load_policy(folder, models=...)"
            )
        return supplied[name]

    members = {}
    for k, each in enumerate(described["members"]):
        plain = member(k, each["name"], each["kind"])
        members[each["name"]] = plain if each["power"] is None else Sharpened(plain, each["power"])
    weights = torch.tensor([each["weight"] for each in described["members"]], dtype=torch.float64)
    settings, dialect = described["threat"], described["dialect"]
    threat: Threat = (
        Box(schema, settings["eps"], tensors["least"], tensors["most"])
        if "eps" in settings
        else Edits(schema, Budget(**settings))
    )
    return Policy(
        Detector(members, weights, described["threshold"]),
        threat,
        described["max_fpr"],
        Dialect(dialect["format"], tuple(map(tuple, dialect["columns"])), dialect["label"]),
        described["benign"],
        described["ignore"],
        described["metrics"],
        described["windows"],
    )
