"""The red-blue game: an episode of real records, replayed through a seven-stage kill chain.

Both strategies are vectors in [0, 1], of three controls and then one number for each attack family.
  red   packet rate, jitter, payload mutation; each family's weight in the mix
  blue  moving-target sensitivity, isolation aggressiveness, playbook; each family's threshold

At each stage red sends a few records of the families mapped to it. If any alerts, blue may contain the attack;
a moving target may also set it back, the more so the slower it is. Red's gain g is the expected value of the
stages that it completes. Red gets g - cost(red) and blue -g - cost(blue), which is equivalent to a zero-sum game.
Payoffs are exact expectations over the episode, so they carry no sampling noise.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from aegislib.game.arena import LEVELS, Arena

MAX_FPR = 0.01
RECORDS_A_STAGE = 3
STAGE_VALUES = (0.05, 0.05, 0.1, 0.15, 0.15, 0.2, 0.3)
THRESHOLD_REACH = 4.0  # in log-odds, either side of the one threshold that would just keep the cap
# The playbooks (watch and deceive; block the source; quarantine the host): their hold on each stage, and their cost.
PLAYBOOK_GRIP = ((0.4,) * 7, (0.9, 0.9, 0.8, 0.6, 0.3, 0.3, 0.3), (0.3, 0.3, 0.6, 0.9, 1.0, 1.0, 1.0))
PLAYBOOK_COST = (0.0, 0.03, 0.03)
CONTAINMENT = (0.1, 0.5)  # the chance that an alert stops the attack under a full grip: least, and what isolation adds
SETBACK = 0.06  # the chance a stage, at full sensitivity, that a moving target stops an attacker who does not dawdle
DEVIATION_COST, TIME_COST, MIX_COST = 0.02, 0.02, 0.05
ALARM_COST, ISOLATION_COST, MOVING_TARGET_COST = 2.0, 0.12, 0.08
LONGEST_DELAY = 5.0  # seconds


class Outcome(NamedTuple):
    """Each (runs, n). detection is on the episode's own mix of families, whatever red's; by_family has one more axis.

    stage_detection: (runs, n, stages), the chance that one record alerts. seconds_a_record: emulated time.
    """

    red: Tensor
    blue: Tensor
    gain: Tensor
    blue_cost: Tensor
    detection: Tensor
    by_family: Tensor
    false_positives: Tensor
    stage_detection: Tensor
    seconds_a_record: Tensor

    @property
    def value(self) -> Tensor:
        """The zero-sum payoff, which red raises and blue lowers."""
        return self.red + self.blue_cost


def _benign_by_family(arenas: list[Arena], part: str) -> Tensor:
    """(runs, families, records): the log-odds of every benign record, under its likeliest family.

    Each family's are in rising order, after as many -inf as make the lengths equal.
    """
    families = len(arenas[0]["thresholds"])
    each = [
        arena[f"{part}/benign_odds"][arena[f"{part}/benign_family"] == k] for arena in arenas for k in range(families)
    ]
    padded = torch.nn.utils.rnn.pad_sequence(each, batch_first=True, padding_value=-torch.inf)
    return padded.sort().values.unflatten(0, (len(arenas), families))


class Emulator:
    """One game a run, on each arena's "validation" or "test" episode."""

    def __init__(self, arenas: list[Arena], part: str = "validation", device: torch.device | str = "cpu") -> None:
        def stacked(name: str) -> Tensor:
            return torch.stack([arena[name] for arena in arenas]).to(device)

        self.runs = len(arenas)
        self._log_odds, self._family = stacked(f"{part}/log_odds"), stacked(f"{part}/family").long()
        self._shares, self._stages = stacked(f"{part}/shares"), stacked("stages").float()
        benign = _benign_by_family(arenas, part).to(device)
        self._benign, self._benign_count = benign, benign.isfinite().sum((1, 2))[:, None]
        # Whatever the thresholds, the records that decide whether the cap holds are among each family's highest.
        validation = _benign_by_family(arenas, "validation")
        allowed = (MAX_FPR * validation.isfinite().sum((1, 2))).long()[:, None]
        self._most_allowed, self._allowed = int(allowed.max()), allowed.to(device)
        highest = validation[..., -self._most_allowed - 1 :]
        odds, place = highest.flatten(1).topk(int(highest.isfinite().sum((1, 2)).max()))
        self._highest_odds, self._highest_family = odds.to(device), (place // highest.shape[2]).to(device)
        self._centre = self._highest_odds.gather(1, self._allowed)[..., None]
        self.dim = 3 + self._shares.shape[1]
        constants = (STAGE_VALUES, PLAYBOOK_GRIP, PLAYBOOK_COST)
        self._values, self._grip, self._playbook_cost = (self._shares.new_tensor(each) for each in constants)
        self._run = torch.arange(self.runs, device=device)[:, None]

    @property
    def box(self) -> tuple[Tensor, Tensor]:
        return self._shares.new_zeros(self.dim), self._shares.new_ones(self.dim)

    def passive_red(self) -> Tensor:
        """No edits and an even mix, (runs, 1, dim)."""
        return self._shares.new_tensor([0, 0, 0] + [0.5] * (self.dim - 3)).expand(self.runs, 1, -1)

    def untuned_blue(self) -> Tensor:
        """Middling responses, and one threshold for all families that just keeps the cap, (runs, 1, dim)."""
        return self._shares.new_full((self.runs, 1, self.dim), 0.5)

    def thresholds(self, blue: Tensor) -> Tensor:
        """(runs, n, families), in log-odds. The cap is a hard constraint: thresholds that would break it on the
        validation records are all raised until they do not."""
        wanted = self._centre + THRESHOLD_REACH * (2 * blue[..., 3:] - 1)
        own = wanted.gather(2, self._highest_family[:, None].expand(-1, wanted.shape[1], -1))
        worst = (self._highest_odds[:, None] - own).topk(self._most_allowed + 1).values
        return wanted + (worst.take_along_dim(self._allowed[..., None], 2) + 1e-4).clamp(min=0)

    def __call__(self, red: Tensor, blue: Tensor) -> Outcome:
        """red, blue: (runs, n, dim), where either n may be 1."""
        n, thresholds = max(red.shape[1], blue.shape[1]), self.thresholds(blue)
        steps = (red[..., :3] * LEVELS).long().clamp(0, LEVELS - 1)
        level = (steps[..., 0] * LEVELS + steps[..., 1]) * LEVELS + steps[..., 2]
        rate, jitter, mutation = (steps / (LEVELS - 1)).unbind(-1)
        log_odds, family = self._log_odds[self._run, level], self._family[self._run, level]
        bar = thresholds.expand(-1, n, -1).gather(2, family.flatten(2).expand(-1, n, -1))
        by_family = (log_odds.flatten(2) - bar).sign_().clamp_(min=0).unflatten(2, log_odds.shape[2:]).mean(3)
        passed = torch.searchsorted(self._benign, thresholds.mT.contiguous(), right=True)
        false_positives = (self._benign.shape[2] - passed).sum(1) / self._benign_count

        weight = 0.02 + red[..., 3:]
        per_stage = self._stages.mT
        stage_detection = ((weight * by_family) @ per_stage) / (weight @ per_stage)
        lopsided = (weight.square() @ per_stage) / (weight @ per_stage).square() - 1 / per_stage.sum(1, keepdim=True)

        moving, isolation, playbook = blue[..., 0], blue[..., 1], (3 * blue[..., 2]).long().clamp(0, 2)
        noticed = 1 - (1 - stage_detection) ** RECORDS_A_STAGE
        contained = noticed * self._grip[playbook] * (CONTAINMENT[0] + CONTAINMENT[1] * isolation[..., None])
        setback = SETBACK * moving * (1 + 2 * jitter)
        gain = ((1 - contained) * (1 - setback[..., None])).cumprod(-1) @ self._values

        red_cost = DEVIATION_COST * (rate + mutation) + TIME_COST * jitter + MIX_COST * lopsided.mean(-1)
        blue_cost = ALARM_COST * false_positives * (1 + 2 * isolation) + self._playbook_cost[playbook]
        blue_cost = blue_cost + ISOLATION_COST * isolation.square() + MOVING_TARGET_COST * moving.square()
        return Outcome(
            gain - red_cost,
            -gain - blue_cost,
            gain,
            blue_cost.expand_as(gain),
            (by_family * self._shares[:, None]).sum(-1),
            by_family,
            false_positives.expand_as(gain),
            stage_detection,
            (1 + LONGEST_DELAY * jitter**4).expand_as(gain),
        )
