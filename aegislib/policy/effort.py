"""Every limit on the rows and queries that tuning and measuring spend. They keep large inputs quick."""

from dataclasses import dataclass, replace

from aegislib.errors import whole_number


@dataclass(frozen=True)
class Effort:
    """Rows are distinct ones. Past a limit they are sampled within each family, and weighted to match.

    Clean recall, false positives and proofs within the budget are never sampled.
    """

    queries: int = 2_048  # a flow, for the headline worst case
    attacked_rows: int = 2_000  # of those that alert and are not proved
    side_queries: int = 128  # and the same two for every other worst case
    side_rows: int = 250
    larger_budget_rows: int = 10_000
    training_attacks: int = 16_000
    training_benign: int = 24_000
    validation_attacks: int = 8_000
    edited_benign: int = 5_000
    usual_benign: int = 5_000  # flows that alerts are explained against
    named_attacks: int = 8_000  # that teach it to tell the families apart
    left_out_families: int = 15
    left_out_flows: int = 30_000  # of each class, that the rows below are drawn from
    left_out_attacks: int = 1_000  # that train each detector with a family left out
    left_out_benign: int = 2_000
    left_out_rows: int = 200  # of the family, that it is tested on

    def __post_init__(self) -> None:
        vars(self)["queries"] = whole_number("queries", self.queries, 1)

    @property
    def lighter(self) -> Effort:
        """For the worst cases beside the headline."""
        return replace(self, queries=min(self.queries, self.side_queries), attacked_rows=self.side_rows)
