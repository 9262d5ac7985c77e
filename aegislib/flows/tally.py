"""How often each key has come, counted in order of arrival and in bounded memory."""

import numpy as np


class _Counted:
    """Sorted keys, and a count for each."""

    def __init__(self) -> None:
        self.keys, self.counts = np.empty(0, np.uint64), np.empty(0, np.int32)

    def find(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where each key is or would go, and whether it is there."""
        places = self.keys.searchsorted(keys)
        return places, self.keys.take(places, mode="clip") == keys if len(self.keys) else np.zeros(len(keys), bool)


class Tally:
    """A running total for each key. `age` forgets the keys that have not come since it was last called."""

    def __init__(self) -> None:
        self._recent, self._older = _Counted(), _Counted()

    def age(self) -> None:
        self._recent, self._older = _Counted(), self._recent

    def add(self, keys: np.ndarray, amounts: np.ndarray | None = None) -> np.ndarray:
        """keys: (n,), well mixed 64-bit hashes, n > 0. Adds each amount, or 1, and returns its key's total so far."""
        order = _grouping_order(keys)
        keys = keys[order]
        is_first = np.concatenate([[True], keys[1:] != keys[:-1]])
        firsts = np.flatnonzero(is_first)
        running = np.arange(len(keys) + 1) if amounts is None else np.concatenate([[0], amounts[order].cumsum()])
        earlier = self._advance(keys[firsts], np.diff(running[np.append(firsts, len(keys))]))
        totals = np.empty(len(keys), np.int64)
        totals[order] = running[1:] + (earlier - running[firsts])[is_first.cumsum() - 1]
        return totals

    def _advance(self, keys: np.ndarray, amounts: np.ndarray) -> np.ndarray:
        """keys: sorted and distinct. Returns their totals from before."""
        recent, earlier = self._recent, np.zeros(len(keys), np.int64)
        places, known = recent.find(keys)
        earlier[known] = recent.counts[places[known]]
        recent.counts[places[known]] += amounts[known]
        if len(new := np.flatnonzero(~known)):
            older_places, aged = self._older.find(keys[new])
            earlier[new[aged]] = self._older.counts[older_places[aged]]
            recent.keys = np.insert(recent.keys, places[new], keys[new])
            recent.counts = np.insert(recent.counts, places[new], earlier[new] + amounts[new])
        return earlier


def _grouping_order(keys: np.ndarray) -> np.ndarray:
    """A stable argsort. Sorting the keys' high bits together with their places is several times as fast, and is the
    same unless two keys differ only in their low bits."""
    low = np.uint64((1 << len(keys).bit_length()) - 1)
    order = (np.sort(keys & ~low | np.arange(len(keys), dtype=np.uint64)) & low).view(np.int64)
    ordered = keys[order]
    return order if (ordered[1:] >= ordered[:-1]).all() else keys.argsort(kind="stable")
