"""The cutting-plane loop: tune against the attacks banked so far, attack the winner, bank what is new."""

from collections.abc import Callable


def cutting_plane[Candidate](
    solve: Callable[[], Candidate], attack: Callable[[Candidate], int], rounds: int
) -> tuple[Candidate, list[int]]:
    """Alternate the two until an attack finds nothing new, or for `rounds` rounds.

    solve: the best candidate against the bank as it stands.
    attack: attacks a candidate afresh, adds to the bank, and returns how many rows newly fell.
    Returns the last candidate, which has been attacked, and that count for each round.
    """
    fallen: list[int] = []
    while True:
        candidate = solve()
        fallen.append(attack(candidate))
        if not fallen[-1] or len(fallen) >= rounds:
            return candidate, fallen
