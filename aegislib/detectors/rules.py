"""A discrete decision layer: rules tried in order of priority, where the first that fires decides.

The AAPO paper names rule priorities but uses them in neither benchmark. They have no gradient, and on a bank need
none: each rule has a random key in [0, 1], and the highest key goes first.
"""

from torch import Tensor


def ruled_alerts(fires: Tensor, verdicts: Tensor, keys: Tensor) -> Tensor:
    """fires: (n, rules), boolean. verdicts: (rules,), True where the rule alerts and False where it clears.

    keys: (..., rules) -> alerts (..., n). A row that no rule fires on is cleared.
    """
    first = ((1 + keys[..., None, :]) * fires).argmax(-1)
    return verdicts[first] & fires.any(-1)
