"""The game's detector and its bank. What the detector says of a record depends on red's edit alone, so every record
is scored once under every edit, and the game then only looks up counts."""

import itertools

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from aegislib.detectors.boosting import Binned
from aegislib.detectors.detector import numbered, part_of
from aegislib.detectors.naming import naming_tree
from aegislib.detectors.trees import Trees
from aegislib.errors import InputError
from aegislib.flows.labels import BENIGN
from aegislib.game.records import Records, layout_of
from aegislib.game.stages import stage_of
from aegislib.policy.effort import Effort
from aegislib.policy.training import PLAIN_RECIPE, Learner, side_by_side

Arena = dict[str, Tensor]

MAX_FPR = 0.01
LEVELS = 4  # of each of red's three edit controls
STEPS, STEP = 65, 0.125  # the thresholds that blue may choose, and the log-odds between two
PERIODS = 4  # stretches of time, with equally many records each
FEWEST, MOST_FAMILIES = 10, 20  # the records that a family needs to play by itself, and how many may
OTHERS = "other attacks"
EDITED_AT_ONCE = 1 << 16  # flows


def red_move(rate: float, jitter: float, mutation: float) -> dict[str, float]:
    """Red's controls as a move: packet rate appends packets, jitter delays, and mutation pads."""
    return {"packets": rate, "answers": 1, "delay": jitter, "jitter": 1, "pad": mutation, "size": mutation}


def level_moves() -> list[dict[str, float]]:
    """One for each of the LEVELS ** 3 settings of red's controls. The first is no edit."""
    return [red_move(*steps) for steps in itertools.product(torch.linspace(0, 1, LEVELS).tolist(), repeat=3)]


def playing_families(*parts: Records) -> list[str]:
    """The larger attack families by name, and then OTHERS if any are left."""
    counts = pd.Series(np.concatenate([part.family for part in parts])).value_counts().drop(BENIGN, errors="ignore")
    large = counts[counts >= FEWEST].sort_index().nlargest(MOST_FAMILIES)
    return sorted(large.index) + [OTHERS] * (len(large) < len(counts))


def family_numbers(records: Records, names: list[str]) -> np.ndarray:
    """Each attack record's place in `names`."""
    return pd.Index(names).get_indexer(records.family) % len(names)


def trees_of(arena: Arena) -> tuple[Trees, Trees]:
    """The booster, which gives a record's attack log-odds, and the tree that names its family."""
    return Trees(part_of(arena, 0), logistic=True), Trees(part_of(arena, 1), logistic=False)


def _trained(train: Records, names: list[str], seed: int) -> tuple[Trees, Trees]:
    """The booster is the plain one of `aegis tune`."""
    records = train.distinct()[0]
    rows, x = records.leaders(), records.features()
    flows = rows.sample(Effort.training_attacks, Effort.training_benign, seed) * rows.about["weight"].to_numpy()
    kept, known = flows > 0, (flows > 0) & rows.is_attack
    family = family_numbers(records, names)[known]
    weight = flows[known] / np.sqrt(np.bincount(family, flows[known])[family])
    (booster,) = side_by_side(
        [lambda: Learner(rows[kept], Binned.points(x[kept]), PLAIN_RECIPE).fit(flows[kept], seed)]
    )
    return booster, naming_tree(x[known], family, weight)


def _outputs(trees: tuple[Trees, Trees], records: Records, moves: list[dict[str, float]]) -> tuple[Tensor, Tensor]:
    """The log-odds and the named family, each (records, moves)."""
    distinct, place = records.distinct()
    some, found = max(1, EDITED_AT_ONCE // len(distinct.flows)), []
    for first in range(0, len(moves), some):
        x = distinct.features(moves[first : first + some])
        found.append(torch.stack([each.total(x.flatten(0, 1)).view(x.shape[:2]) for each in trees]))
    odds, named = torch.cat(found, 2)[:, place]
    return odds.masked_fill_(torch.tensor(records.always_alerts)[:, None], torch.inf), named.long()


def _tally(outputs: tuple[Tensor, Tensor], family: np.ndarray, families: int, thresholds: Tensor) -> Tensor:
    """How many records there are in each cell of (periods, true families, moves, named families, thresholds passed).

    Most cells are empty, so this is (2, cells that are not): their flat places, and their counts.
    """
    odds, named = outputs
    period, moves = torch.arange(len(odds)) * PERIODS // len(odds), odds.shape[1]
    place = ((period * families + torch.tensor(family))[:, None] * moves + torch.arange(moves)) * families + named
    counts = (place * (STEPS + 1) + torch.bucketize(odds, thresholds)).flatten().bincount()
    return torch.stack([filled := counts.nonzero()[:, 0], counts[filled]]).int()


def alert_counts(arena: Arena, name: str, period: int | None = None) -> tuple[Tensor, Tensor]:
    """From a tally such as "test/attacks": the records that alert, (true families, moves, named families, STEPS), and
    all the records, (true families,). Benign records have one move, and count as the first true family."""
    families, moves = len(arena["stages"]), LEVELS**3 if name.endswith("attacks") else 1
    (place, count), shape = arena[name].long(), torch.Size((families, moves, families, STEPS + 1))
    count = count if period is None else count * (place // shape.numel() == period)
    counts = count.new_zeros(shape.numel()).index_add_(0, place % shape.numel(), count).view(shape)
    at_most = counts.cumsum(3)
    return (at_most[..., -1:] - at_most[..., :-1]).float(), at_most[:, 0, :, -1].sum(1).float()


def build_arena(train: Records, validation: Records, test: Records, seed: int) -> Arena:
    """Train the detector, and tally its outputs on all the validation and all the test records.

    Beside the trees and the tallies, it holds the records' layout, each family's stage, and the STEPS thresholds. The
    middle one just keeps the cap on the validation records.
    """
    parts, layout = {"training": train, "validation": validation, "test": test}, layout_of(train, validation, test)
    for name, records in parts.items():
        if len(set(records.family == BENIGN)) < 2:
            raise InputError(f"the {name} records must include both benign ones and attacks")
    if (count := (validation.family == BENIGN).sum()) < 1 / MAX_FPR:
        raise InputError(
            f"a cap of {MAX_FPR:.0%} needs {1 / MAX_FPR:.0f} benign validation records, and there are {count}"
        )
    names, moves = playing_families(train, validation, test), level_moves()
    trees = _trained(train, names, seed)
    benign = {part: _outputs(trees, parts[part].benign, moves[:1]) for part in ("validation", "test")}
    odds = benign["validation"][0].flatten().sort(descending=True).values
    thresholds = odds[int(MAX_FPR * len(odds))] + STEP * (torch.arange(STEPS) - STEPS // 2)
    if thresholds.isinf().any():
        raise InputError(f"over {MAX_FPR:.0%} of the benign validation flows lack a measurement, and so always alert")
    arena = numbered([each.nodes for each in trees])
    arena |= {"stages": torch.tensor([stage_of(name) for name in names]), "thresholds": thresholds}
    arena["layout"] = torch.tensor(layout)
    for part, outputs in benign.items():
        attacks = parts[part].attacks
        edited, family = _outputs(trees, attacks, moves), family_numbers(attacks, names)
        arena[f"{part}/attacks"] = _tally(edited, family, len(names), thresholds)
        arena[f"{part}/benign"] = _tally(outputs, np.zeros(len(outputs[0]), int), len(names), thresholds)
    return arena
