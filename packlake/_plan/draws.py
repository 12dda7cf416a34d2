"""Random numbers and permutations that are hashes of their *coordinates*, such as the seed, the epoch and an id.

So any rank can repeat any draw, in any order, without keeping a state. Checkpoints rely on these values: any change to
them needs a new `ORDER_VERSION`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

ORDER_VERSION = 1

# Up to this size a permutation is a sort of hashes; a Feistel network mixes poorly on a small domain.
_SORTED_UP_TO = 1024
_FEISTEL_ROUNDS = 8
# Permutations whose tables are kept. One of a million rows has 32 KB.
_REMEMBERED = 256


def hash64(*coordinates: int | str) -> int:
    """Return 64 bits that depend on every coordinate and on their order."""
    text = "\x1f".join(map(str, coordinates))
    return int.from_bytes(blake2b(text.encode(), digest_size=8).digest(), "little")


def uniform(*coordinates: int | str) -> float:
    """Return a number in [0, 1) that depends on every coordinate."""
    return (hash64(*coordinates) >> 11) / (1 << 53)


class Draws:
    """The draws of one use of one sample. Each has a name, so that turning one option on leaves the others alone."""

    __slots__ = ("_coordinates", "_prefix")

    def __init__(self, seed: int, epoch: int, sample_id: str, window: str = "", repeat: int = 0) -> None:
        self._coordinates = seed, epoch, sample_id, window, repeat
        self._prefix = b""  # hashed at the first draw, since many samples draw nothing

    def uniform(self, name: str, index: int = 0) -> float:
        """Return a number in [0, 1). `index` tells apart several draws of one name."""
        return (int.from_bytes(self.digest(f"{name}\x1f{index}".encode()), "little") >> 11) / (1 << 53)

    def chance(self, rate: float, name: str, index: int = 0) -> bool:
        """Return True with the probability `rate`."""
        return rate > 0 and self.uniform(name, index) < rate

    def below(self, count: int, name: str, index: int = 0) -> int:
        """Return a whole number from 0 to `count` - 1."""
        return int(self.uniform(name, index) * count) if count > 1 else 0

    def generator(self, name: str) -> np.random.Generator:
        """Return a numpy generator, for code that needs any number of draws."""
        return np.random.Generator(np.random.PCG64(int.from_bytes(self.digest(name.encode()), "little")))

    def digest(self, text: bytes) -> bytes:
        """Return the bytes of `hash64(hash64(*coordinates), text)`."""
        self._prefix = self._prefix or b"%d\x1f" % hash64(*self._coordinates)
        return blake2b(self._prefix + text, digest_size=8).digest()


def uniforms(draws: Sequence[Draws], name: str) -> NDArray[np.float64]:
    """Return `uniform(name)` of each of many samples."""
    text = f"{name}\x1f0".encode()
    return (np.frombuffer(b"".join([sample.digest(text) for sample in draws]), "<u8") >> 11) / (1 << 53)


def many_uniforms(draws: Sequence[Draws], name: str, count: int) -> NDArray[np.float64]:
    """Return (samples, count) numbers in [0, 1), for the cost of one draw of each sample."""
    keys = np.frombuffer(b"".join([sample.digest(name.encode()) for sample in draws]), "<u8")
    return (_scramble(np.arange(count, dtype=np.uint64), keys[:, None]) >> 11) / (1 << 53)


def hashes(names: NDArray[np.int64], key: int) -> NDArray[np.uint64]:
    """Return 64 bits for each of some numbers. Different numbers get different bits."""
    return _scramble(names.astype(np.uint64), key)


def permute(positions: NDArray[np.int64], size: int, key: int) -> NDArray[np.int64]:
    """Return the values at `positions` of the permutation of range(size) that `key` names.

    A large permutation is never built, so the cost follows the number of positions and not `size`.
    """
    if size <= _SORTED_UP_TO:
        return _small_permutation(size, key)[positions]
    rounds = _round_tables(size, key)
    values = _feistel(positions.astype(np.int64), rounds)
    # The network permutes a rectangle slightly larger than `size`: follow each stray value until it is back inside.
    while (outside := values >= size).any():
        values[outside] = _feistel(values[outside], rounds)
    return values


@lru_cache(maxsize=_REMEMBERED)
def _small_permutation(size: int, key: int) -> NDArray[np.int64]:
    return np.argsort(_scramble(np.arange(size, dtype=np.uint64), key), kind="stable")


@lru_cache(maxsize=_REMEMBERED)
def _round_tables(size: int, key: int) -> list[NDArray[np.int32]]:
    """Return the round functions of a Feistel network over a rectangle of at least `size` cells.

    They alternate: what each column adds to the row, and what each row adds to the column.
    """
    rows = math.isqrt(size - 1) + 1
    sides = -(-size // rows), rows
    tables = []
    for turn in range(_FEISTEL_ROUNDS):
        scrambled = _scramble(np.arange(sides[turn % 2], dtype=np.uint64), hash64(key, turn))
        tables.append(((scrambled >> 1) % sides[1 - turn % 2]).astype(np.int32))
    return tables


def _feistel(values: NDArray[np.int64], rounds: list[NDArray[np.int32]]) -> NDArray[np.int64]:
    columns, rows = len(rounds[0]), len(rounds[1])
    row, column = np.divmod(values, columns)
    for to_row, to_column in zip(rounds[::2], rounds[1::2], strict=True):
        row = (row + to_row[column]) % rows
        column = (column + to_column[row]) % columns
    return row * columns + column


def _scramble(values: NDArray[np.uint64], key: int | NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Return SplitMix64's output function, over a counter that starts at `key`."""
    mixed = values * np.uint64(0x9E3779B97F4A7C15) + np.asarray(key, np.uint64)
    mixed = (mixed ^ (mixed >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> 27)) * np.uint64(0x94D049BB133111EB)
    return (mixed ^ (mixed >> 31)).astype(np.uint64, copy=False)
