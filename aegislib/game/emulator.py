"""The red-blue game: real records, replayed through a kill chain.

Both strategies are vectors in [0, 1].
  red   for each attack family: packet rate, jitter, payload mutation, and its weight in the mix
  blue  moving-target sensitivity, isolation aggressiveness, playbook; then each family's threshold

At each stage red sends records of the families that belong to it. Red's gain g is mostly the chance that a record is
missed, with earlier stages counting more. The rest is the value of the stages that it completes: an alert may contain
the attack, and a moving target may set it back, the more so the slower it is. Red gets g - cost(red) and blue
-g - cost(blue), which is equivalent to a zero-sum game. Payoffs are exact expectations over all the records.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, one_hot

from aegislib.errors import InputError
from aegislib.game.arena import LEVELS, MAX_FPR, STEPS, Arena, alert_counts
from aegislib.game.stages import STAGES

RED, BLUE = 0, 1
MISSES, PROGRESS = 0.8, 0.2  # the two parts of red's gain
STAGE_WEIGHTS = (7, 6, 5, 4, 3, 2, 1)  # of a miss
STAGE_VALUES = (1, 1, 2, 3, 3, 4, 6)  # of completing the stage
RECORDS_A_STAGE = 3  # of which any one can start the response
MIX_REACH = 4.0  # red may multiply or divide a family's share of its stage by e to this power
# The playbooks (watch and deceive; block the source; quarantine the host): their hold on each stage, and their cost.
PLAYBOOK_GRIP = ((0.4,) * 7, (0.9, 0.9, 0.8, 0.7, 0.7, 0.7, 0.7), (0.3, 0.3, 0.6, 0.9, 1.0, 1.0, 1.0))
PLAYBOOK_COST = (0.0, 0.006, 0.006)
CONTAINMENT = (0.1, 0.5)  # the chance that an alert stops the attack under a full grip: least, and what isolation adds
SETBACK = 0.06  # the chance a stage, at full sensitivity, that a moving target stops an attacker who does not dawdle
EDIT_COST, MIX_COST = 0.02, 0.05  # of each control in full, and of the squared distance from the captured mix
ALARM_COST, ISOLATION_COST, MOVING_TARGET_COST = 0.5, 0.024, 0.016
LONGEST_DELAY = 5.0  # seconds


class Outcome(NamedTuple):
    """Each (runs, n). detection is on the records' own mix of families, whatever red's; by_family has one more axis.

    stage_detection: (runs, n, stages), the chance that one record alerts. seconds_a_record: the same, emulated time.
    """

    red: Tensor
    blue: Tensor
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


class Emulator:
    """One game a run, on each arena's "validation" or "test" records, or on one `period` of them.

    shares: (runs, 1, families), of the attack records. stages: (runs, 1, stages), True for those that have any.
    shares_a_stage: (runs, families, families), True where the second has records, at the stage of the first.
    boxes: the bounds of red's strategies, and of blue's.
    """

    def __init__(
        self,
        arenas: list[Arena],
        part: str = "validation",
        device: torch.device | str = "cpu",
        period: int | None = None,
    ) -> None:
        if not isinstance(arenas, list | tuple) or not arenas:
            raise InputError("an emulator takes a list of arenas, one for each run: `Emulator([arena])`")

        def stacked(name: str, period: int | None) -> list[Tensor]:
            each = (alert_counts(arena, name, period) for arena in arenas)
            return [torch.stack(tables).to(device) for tables in zip(*each, strict=True)]

        self.runs, self.families = len(arenas), len(arenas[0]["stages"])
        self._caught, attacks = stacked(f"{part}/attacks", period)
        self._attacks, self.shares = attacks[:, None].clamp(min=1), (attacks / attacks.sum(1, keepdim=True))[:, None]
        alarms, benign = stacked(f"{part}/benign", period)
        self._alarms, self._benign = alarms[:, 0, 0].contiguous(), benign[:, :1]
        # For each family and threshold, its false alarms on the validation records at each raise that may be needed.
        alarms, benign = stacked("validation/benign", None)
        raised = (torch.arange(STEPS)[:, None] + torch.arange(STEPS // 2 + 1)).clamp(max=STEPS - 1).to(device)
        self._raised = alarms[:, 0, 0][..., raised].flatten(0, 2)
        self._allowed = (MAX_FPR * benign[:, :1, None].double()).floor().float()

        self._in_stage = one_hot(arenas[0]["stages"], len(STAGES)).to(attacks)
        self.stages = self.shares @ self._in_stage > 0
        self.shares_a_stage = self._in_stage @ self._in_stage.T * self.shares > 0
        weights, values = (self.stages * attacks.new_tensor(each) for each in (STAGE_WEIGHTS, STAGE_VALUES))
        self._weights, self._values = weights / weights.sum(2, keepdim=True), values / values.sum(2, keepdim=True)
        self._grip, self._playbook_cost = attacks.new_tensor(PLAYBOOK_GRIP), attacks.new_tensor(PLAYBOOK_COST)
        self._captured_mix, self._family_weights = self._within_stages(self.shares), self._weights @ self._in_stage.T
        self._family = torch.arange(self.runs * self.families, dtype=torch.int32, device=device).view(self.runs, 1, -1)
        dims = 4 * self.families, 3 + self.families
        self.boxes = [(attacks.new_zeros(dim), attacks.new_ones(dim)) for dim in dims]

    def passive_red(self) -> Tensor:
        """The attacks as they were captured, (runs, 1, dim)."""
        return self.shares.new_tensor([0, 0, 0, 0.5] * self.families).expand(self.runs, 1, -1)

    def untuned_blue(self) -> Tensor:
        """Middling responses, and one threshold for all families that just keeps the cap, (runs, 1, dim)."""
        return self.shares.new_full((self.runs, 1, 3 + self.families), 0.5)

    def steps(self, blue: Tensor) -> Tensor:
        """(runs, n, families), places among the arena's thresholds. The cap is a hard constraint: thresholds that
        would break it on the validation records are all raised until they do not."""
        wanted = (blue[..., 3:] * (STEPS - 1)).round().int()
        alarms = embedding_bag((self._family * STEPS + wanted).flatten(0, 1), self._raised, mode="sum")
        needed = (alarms.unflatten(0, wanted.shape[:2]) > self._allowed).sum(2, keepdim=True, dtype=torch.int32)
        return (wanted + needed).clamp_(max=STEPS - 1)

    def by_edit(self, blue: Tensor) -> Tensor:
        """Each family's detection under each of red's edits, (runs, n, edits, families)."""
        edits = torch.arange(LEVELS**3, dtype=torch.int32, device=blue.device)[:, None]
        steps = self.steps(blue)
        return torch.stack([self._detected(edits, each) for each in steps.split(1, 1)], 1)

    def _detected(self, edit: Tensor, steps: Tensor) -> Tensor:
        """edit, steps: (runs, n or 1, families). A record meets the threshold of the family that it is named as."""
        rows = (self._family * LEVELS**3 + edit) * (self.families * STEPS)
        places = rows[..., None] + (self._family[:1] * STEPS + steps)[:, :, None]
        return self._caught.view(-1).index_select(0, places.flatten()).view_as(places).sum(3) / self._attacks

    def _within_stages(self, weight: Tensor) -> Tensor:
        return weight / (weight @ self._in_stage @ self._in_stage.T).clamp(min=1e-30)

    def __call__(self, red: Tensor, blue: Tensor) -> Outcome:
        """red, blue: (runs, n, dim), where either n may be 1."""
        controls, steps = red.unflatten(2, (self.families, 4)), self.steps(blue)
        rate, jitter, mutation = (controls[..., :3] * LEVELS).int().clamp_(max=LEVELS - 1).unbind(3)
        by_family = self._detected((rate * LEVELS + jitter) * LEVELS + mutation, steps)
        alarms = self._alarms.view(-1).index_select(0, (self._family * STEPS + steps).flatten())
        false_positives = alarms.view_as(steps).sum(2) / self._benign

        mix = self._within_stages(self.shares * (MIX_REACH * (2 * controls[..., 3] - 1)).exp())
        edits, jitter = (rate + jitter + mutation) / (LEVELS - 1), jitter / (LEVELS - 1)
        seen, slowness, delay = ((mix * each) @ self._in_stage for each in (by_family, jitter, jitter**4))
        moving, isolation, playbook = blue[..., 0], blue[..., 1], (3 * blue[..., 2]).long().clamp(0, 2)
        noticed = 1 - (1 - seen) ** RECORDS_A_STAGE
        contained = noticed * self._grip[playbook] * (CONTAINMENT[0] + CONTAINMENT[1] * isolation[..., None])
        setback = SETBACK * moving[..., None] * (1 + 2 * slowness) * self.stages
        completed = ((1 - contained) * (1 - setback)).cumprod(2)
        gain = (MISSES * self._weights * (1 - seen) + PROGRESS * self._values * completed).sum(2)

        red_cost = EDIT_COST * mix * edits + MIX_COST * (mix - self._captured_mix).square()
        blue_cost = ALARM_COST * false_positives * (1 + 2 * isolation) + self._playbook_cost[playbook]
        blue_cost = blue_cost + ISOLATION_COST * isolation.square() + MOVING_TARGET_COST * moving.square()
        return Outcome(
            gain - (self._family_weights * red_cost).sum(2),
            -gain - blue_cost,
            blue_cost.expand_as(gain),
            (by_family * self.shares).sum(2),
            by_family,
            false_positives.expand_as(gain),
            seen,
            (1 + LONGEST_DELAY * delay).expand_as(seen),
        )
