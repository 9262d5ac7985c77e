"""How a defender is judged on test records: inside the game, and as the detector that is exported."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
from torch import Tensor

from aegislib.detectors.heads import Heads
from aegislib.flows.labels import BENIGN
from aegislib.game.arena import Arena
from aegislib.game.emulator import Emulator
from aegislib.game.export import blue_detectors
from aegislib.game.opponents import Mixture, best_response, by_edit, expected
from aegislib.game.records import Records
from aegislib.policy.effort import Effort
from aegislib.threats.attack import worst_moves
from aegislib.threats.budget import Budget

QUERIES = 256  # for each attacked record


def judge(arenas: list[Arena], blue: Mixture, seed: int) -> pd.DataFrame:
    """A row a run, in percent: on the attacks as captured, under each family's worst edit, and against a best reply."""
    game, blue = Emulator(arenas, "test", blue.strategies.device), blue.in_use()
    quiet, attacked = expected(game, game.passive_red(), blue), best_response(game, blue, seed)
    worst = by_edit(game, blue).amin(1)
    # The chance that a stage's first alert comes within five seconds, and the time that half its attacks take to.
    missed, pace, present = 1 - attacked.stage_detection[:, 0], attacked.seconds_a_record[:, 0], game.stages[:, 0]
    soon = 1 - missed ** (5 / pace).floor().clamp(min=1)
    seconds = pace * (math.log(0.5) / missed.clamp(1e-9, 0.999).log()).ceil()
    table = {
        "detection": 100 * quiet.detection[:, 0],
        "false positives": 100 * quiet.false_positives[:, 0],
        "attacked detection": 100 * (worst * game.shares[:, 0]).sum(1),
        "attacked payoff": 100 * attacked.blue[:, 0],
        "stages seen in 5 s": 100 * (soon * present).sum(1) / present.sum(1),
        "seconds to detect": seconds.masked_fill(~present, math.nan).nanmedian(1).values,
    }
    for name, rates in (("family", quiet.by_family[:, 0]), ("attacked family", worst)):
        table |= {f"{name} {k}": 100 * column for k, column in enumerate(rates.T)}
    return pd.DataFrame({name: column.cpu().numpy() for name, column in table.items()})


def judge_exported(arena: Arena, test: Records, blues: Tensor, attacked: Sequence[bool], seed: int) -> pd.DataFrame:
    """A row for each of `blues` (n, dim), in percent, from its exported detector.

    Detection and false positives are on all the records. Those that are `attacked` also get a worst case, under the
    `reshape` attacker of `aegis tune`, who searches each record of a sample by itself.
    """
    distinct, place = test.distinct()
    x, is_attack, attacks = distinct.features(), test.family != BENIGN, distinct.attacks
    weight = attacks.leaders().sample(Effort.side_rows, 0, seed) * attacks.leaders().about["weight"].to_numpy()
    sample, rows = attacks[np.flatnonzero(weight)], []
    threat, sampled = sample.under(Budget())

    def worst_case(detector: Heads) -> float:
        lowest, _ = worst_moves(
            detector.score, threat, sampled, queries=QUERIES, seed=seed, good_enough=detector.threshold
        )
        return np.average((lowest > detector.threshold).numpy() | sample.always_alerts, weights=weight[weight > 0])

    for detector, is_attacked in zip(blue_detectors(arena, blues), attacked, strict=True):
        alerts = (detector.score(x) > detector.threshold).numpy()[place] | test.always_alerts
        rows.append(
            [alerts[is_attack].mean(), alerts[~is_attack].mean(), worst_case(detector) if is_attacked else math.nan]
        )
    return 100 * pd.DataFrame(rows, columns=["detection", "false positives", "worst case"])
