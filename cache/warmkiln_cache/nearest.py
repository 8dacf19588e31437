"""Finds the stored key that differs from a given one in the fewest fields, among all of them.

Each field's value has a bitmap of the keys that hold it. Adding up one bitmap for each field counts
every key's differences at once, so the time hardly depends on how many keys there are.
"""

import itertools
import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence

from pyroaring import BitMap

from warmkiln.manifests import Key

Term = tuple[str, str]  # a field's name and value


class NearestKeys:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._numbers = itertools.count()
        self._all = BitMap()
        self._with_name: defaultdict[str, BitMap] = defaultdict(BitMap)
        self._with_term: dict[Term, tuple[Term, BitMap]] = {}
        self._terms: dict[int, tuple[Term, ...]] = {}

    def add(self, key: Key) -> int:
        """The number by which to remove it."""
        with self._lock:
            number = next(self._numbers)
            terms = []
            for term in key.items():
                if term not in self._with_term:
                    self._with_term[term] = term, BitMap()
                shared_copy, holders = self._with_term[term]
                terms.append(shared_copy)
                holders.add(number)
                self._with_name[term[0]].add(number)
            self._all.add(number)
            self._terms[number] = tuple(terms)
            return number

    def remove(self, number: int) -> None:
        with self._lock:
            self._all.remove(number)
            for term in self._terms.pop(number):
                self._with_term[term][1].remove(number)
                self._with_name[term[0]].remove(number)
                if not self._with_term[term][1]:
                    del self._with_term[term]
                if not self._with_name[term[0]]:
                    del self._with_name[term[0]]

    def having(self, fields: Key) -> BitMap:
        """The numbers of the keys that have these values."""
        with self._lock:
            found = (self._with_term.get(term) for term in fields.items())
            return BitMap.intersection(self._all, *(e[1] if e else BitMap() for e in found))

    def mismatch(self, key: Key, same: Sequence[str], present: Sequence[str]) -> list[str]:
        """The fields in which the nearest other key differs. The last one added wins a tie."""
        with self._lock:
            pool = self._all.copy()
            for name in present:
                pool &= self._with_name.get(name, BitMap())
            differing = {
                name: self._differing(pool, key, name) for name in {*key, *self._with_name}
            }
        for name in same:
            pool -= differing.get(name, BitMap())
        digits = _count(differing.values())
        pool &= BitMap.union(BitMap(), *digits)
        for digit in reversed(digits):
            pool = (pool - digit) or pool
        return sorted(name for name, keys in differing.items() if pool and pool.max() in keys)

    def _differing(self, pool: BitMap, key: Key, name: str) -> BitMap:
        if name not in key:
            return pool & self._with_name[name]
        found = self._with_term.get((name, key[name]))
        return pool - found[1] if found else pool.copy()


def _count(sets: Iterable[BitMap]) -> list[BitMap]:
    """In how many sets each number is, in binary: item i holds those whose count has bit i."""
    digits: list[BitMap] = []
    for carry in sets:
        for at, digit in enumerate(digits):
            if not carry:
                break
            digits[at] = digit ^ carry
            carry = digit & carry
        if carry:
            digits.append(carry)
    return digits
