"""The audit beside Veritas and ART, and `pgd` beside torchattacks on two public image models.

Run it with `make peers` and then `python -m aegislib.study.audit_peers`. It needs the CICIDS2017 sample, and
downloads the two models.
"""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import torch

from aegislib import catalog
from aegislib.auditing.case import prepare_audit
from aegislib.auditing.deployed import Deployed
from aegislib.detectors.tree_search import EVADED, PROVED, UNDECIDED
from aegislib.images.models import logits_in
from aegislib.images.pgd import margin, pgd
from aegislib.study.timing import in_turns
from aegislib.threats.attack import scores_of, worst_moves
from aegislib.threats.edits import Edits

LEFT_OUT = ["id", "Flow ID", "Src IP", "Src Port", "Dst IP", "Timestamp", "Label", "Attempted Category"]


def _timed(work: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[Any, float]:
    seconds, results = in_turns({work: lambda: work(*arguments, **options)}, 1)
    return results[work], seconds[work]


def beside_veritas(booster: Any, detector: Deployed, threat: Edits, rows: torch.Tensor) -> pd.DataFrame:
    """Both decide whether the booster alerts throughout the same boxes, on one thread. Veritas has a second a box."""
    import veritas

    low, high = (np.nan_to_num(detector.matrix(end)).astype(np.float32).astype(float) for end in threat.bounds(rows))
    trees, config = veritas.get_addtree(booster), veritas.Config(veritas.HeuristicType.MIN_OUTPUT)
    config.ignore_state_when_worse_than, config.stop_when_num_solutions_exceeds = 0.0, 1
    boxes = [
        [(k, veritas.Interval(a, np.nextafter(b, np.inf))) for k, (a, b) in enumerate(zip(*ends, strict=True))]
        for ends in zip(low, high, strict=True)
    ]

    def decide(box: list[Any]) -> int:
        search = config.get_search(trees, box)
        stopped = search.step_for(1.0, 10)
        return EVADED if search.num_solutions() else PROVED if stopped == veritas.StopReason.NO_MORE_OPEN else UNDECIDED

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    detector.sums[0].decide(low[:1], high[:1])  # compiles it
    found = {
        "ours": _timed(detector.sums[0].decide, low, high),
        "Veritas": _timed(lambda: np.array([*map(decide, boxes)])),
    }
    torch.set_num_threads(threads)
    ours = found["ours"][0]
    return pd.DataFrame(
        {"boxes": len(low), "proved": (each == PROVED).sum(), "undecided": (each == UNDECIDED).sum()}
        | {"method": name, "contradicting ours": (each * ours < 0).sum(), "seconds": seconds}
        for name, (each, seconds) in found.items()
    )


def beside_art(detector: Deployed, threat: Edits, rows: torch.Tensor, queries: int) -> pd.DataFrame:
    """ART's attacks move in our cube of edits, and get about as many queries. Any query that passes counts for them,
    and ends their attack on that flow."""
    from art.attacks.evasion import HopSkipJump, ZooAttack
    from art.estimators.classification import BlackBoxClassifier

    logging.getLogger("art").setLevel(logging.ERROR)
    attacks = {
        "HopSkipJump": lambda model: HopSkipJump(model, init_size=queries, verbose=False),
        "ZOO": lambda model: ZooAttack(
            model,
            max_iter=queries // (2 * threat.dim),
            nb_parallel=threat.dim,
            **{"learning_rate": 0.1, "variable_h": 0.2, "initial_const": 1e3, "abort_early": False},
            **{"use_resize": False, "use_importance": False, "verbose": False},
        ),
    }

    def evades(attack: Callable[[Any], Any], row: torch.Tensor) -> bool:
        def predict(moves: np.ndarray) -> np.ndarray:
            scores = scores_of(detector.score, threat, row[None], torch.tensor(moves).double().clamp(0, 1)[None])[0]
            if (scores <= 0).any():
                raise StopIteration
            return torch.stack([-scores, scores], 1).div(2).numpy()

        try:
            model = BlackBoxClassifier(predict, (threat.dim,), 2, clip_values=(0, 1))
            attack(model).generate(np.zeros((1, threat.dim), np.float32))
        except StopIteration:
            return True
        return False

    (lowest, _), seconds = _timed(worst_moves, detector.score, threat, rows, queries=queries, seed=0, good_enough=0)
    found = [{"method": "ours", "evasions": int((lowest <= 0).sum()), "seconds": seconds}]
    for name, attack in attacks.items():
        evasions, seconds = _timed(sum, (evades(attack, row) for row in rows))
        found.append({"method": name, "evasions": evasions, "seconds": seconds})
    return pd.DataFrame(found).assign(flows=len(rows))


def beside_torchattacks(steps: int = 10) -> pd.DataFrame:
    """Crops of scikit-learn's two photographs, labelled by each model itself. A higher margin is a stronger attack."""
    import timm
    import torchattacks
    import transformers
    from sklearn.datasets import load_sample_images

    photographs = torch.tensor(np.stack(load_sample_images().images)).permute(0, 3, 1, 2) / 255
    x = torch.cat([photographs[..., top : top + 224, left : left + 224] for top in (0, 200) for left in (0, 200, 400)])
    models: dict[str, Callable[[str], Any]] = {
        "timm/resnet18.a1_in1k": lambda name: timm.create_model(f"hf_hub:{name}", pretrained=True),
        "google/vit-base-patch16-224": transformers.AutoModelForImageClassification.from_pretrained,
    }

    class Bare(torch.nn.Module):
        """torchattacks needs this wrapper."""

        def __init__(self, model: torch.nn.Module) -> None:
            super().__init__()
            self.model = model

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return logits_in(self.model(x))

    found = []
    for name, load in models.items():
        bare = Bare(model := load(name)).eval()
        y = bare(x).argmax(1)
        for eps in (0.25 / 255, 2 / 255):
            theirs = torchattacks.PGD(bare, eps=eps, alpha=2.5 * eps / steps, steps=steps)
            runs = {"ours": _timed(pgd, model, x, y, eps=eps, steps=steps), "torchattacks": _timed(theirs, x, y)}
            for method, (worst, seconds) in runs.items():
                margins = margin(bare(worst).detach(), y)
                row = {"model": name, "eps × 255": 255 * eps, "method": method, "robust": int((margins < 0).sum())}
                found.append(row | {"of": len(x), "mean margin": float(margins.mean()), "seconds": seconds})
    return pd.DataFrame(found)


def main() -> None:
    import lightgbm

    flows = pd.concat(map(pd.read_csv, catalog.files("cicids2017-sample"))).sample(frac=1, random_state=0)
    earlier, later = flows[:32_000], flows[32_000:]
    model = lightgbm.LGBMClassifier(n_estimators=300, verbose=-1)
    model.fit(earlier.drop(columns=LEFT_OUT), earlier["Label"] != "BENIGN")
    case = prepare_audit(model, later)
    rows = case.data.attacks.rows[torch.randperm(len(case.data.attacks), generator=torch.Generator().manual_seed(0))]
    for name, attacker in case.threat.attackers().items():
        print(name, beside_veritas(model.booster_, case.detector, attacker, rows[:2000]).round(2), sep="\n")
    # Few flows evade at the default budget, so the search is compared at three times it.
    print(beside_art(case.detector, case.threat.scaled(3), rows[:60], 1024).round(2))
    print(beside_torchattacks().round(2).to_string())


if __name__ == "__main__":
    main()
