"""Groups of near-duplicates, in a fixed number of sorts whatever the pictures are.

Each pass sorts the groups' leaders by another sample of their hashes' bits, so that similar ones come to lie side by
side. A picture joins a group only if it resembles that group's leader itself, so similarity never chains.
"""

from __future__ import annotations

import hashlib
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from packlake._media.measures import SKETCH_BYTES, SKETCH_GREYS

Numbers = NDArray[np.int64]

_PASSES = 32
# Merging two groups can set members free. The last passes merge none, so that those find a group again.
_SETTLING_PASSES = 6
# Every other pass cuts runs of similar neighbours short: a long run, such as a film's frames, needs many leaders.
_SHORT_RUN = 8
_PAIRS_AT_ONCE = 16384

# Copies of real photos differ by up to about 20 bits, 8 greys and 4 in colour; distinct ones by 100 bits or more.
_MOST_BITS, _MOST_SHARE_OF_SET_BITS = 32, 0.3
_GREY_NOISE, _GREY_SHARE_OF_RANGE, _MOST_GREY, _MOST_COLOUR = 3, 0.06, 12, 8
_SECONDS, _SHARE_OF_SECONDS = 0.1, 0.03


class PictureHashes(NamedTuple):
    """Of n pictures, or of n videos."""

    hashes: NDArray[np.uint64]
    """(n, 4)"""
    sketches: NDArray[np.uint8]
    """(n, frames × SKETCH_BYTES)"""
    seconds: NDArray[np.float32]
    files: NDArray[np.int64]
    """The checksum of each one's file. Different ranges of one file may look alike, and are no copies of each other."""


def group_leaders(prints: PictureHashes) -> Numbers:
    """For each row, the leader of its group: its first row. So give the rows best first."""
    count = len(prints.hashes)
    leader = np.arange(count)
    # Rows with equal keys stay in this order, which brings copies together among pictures that share one hash.
    weights = np.frombuffer(hashlib.shake_128(b"weights").digest(prints.sketches.shape[1]), np.uint8)
    by_look = np.argsort(np.einsum("ij,j->i", prints.sketches, weights.astype(np.int32), dtype=np.int32), kind="stable")
    hashes = prints.hashes.take(by_look, axis=0)
    words, active = np.ascontiguousarray(hashes.T), np.arange(count, dtype=np.uint64)
    for number in range(_PASSES if count > 1 else 0):
        places = _sorted(words, active, number)
        links = _close_to_next(hashes, places)
        links = links[_similar(prints, by_look[places[links]], by_look[places[links + 1]])]
        links = links[(links + number // 2) % _SHORT_RUN != 0] if number % 2 else links
        if len(links):
            left, right = by_look[places[links]], by_look[places[links + 1]]
            _join(prints, leader, links, left, right, settling=number >= _PASSES - _SETTLING_PASSES)
            active = np.flatnonzero(leader[by_look] == by_look).view(np.uint64)
    return leader


def _sorted(words: NDArray[np.uint64], active: NDArray[np.uint64], number: int) -> Numbers:
    """Each bit of the key comes from one of the four words. The place rides in the low bits, so there are no ties."""
    one, two, *turns = np.frombuffer(hashlib.shake_128(b"%d" % number).digest(48), "<u8")
    low = np.uint64((1 << words.shape[1].bit_length()) - 1)
    keys = np.empty(len(active), np.uint64)
    for start in range(0, len(active), _PAIRS_AT_ONCE):
        own = active[start : start + _PAIRS_AT_ONCE]
        key = own.copy()
        masks = (one & two, one & ~two, ~one & two, ~one & ~two)
        for word, mask, turn in zip(words, masks, turns, strict=True):
            bits, by = word.take(own.view(np.int64)), turn % np.uint64(63) + np.uint64(1)
            key |= (bits << by | bits >> (np.uint64(64) - by)) & (mask & ~low)
        keys[start : start + len(own)] = key
    keys.sort()
    keys &= low
    return keys.view(np.int64)


def _close_to_next(hashes: NDArray[np.uint64], places: Numbers) -> Numbers:
    found = []
    for start in range(0, len(places), _PAIRS_AT_ONCE):
        own = hashes.take(places[start : start + _PAIRS_AT_ONCE + 1], axis=0)
        found.append(start + np.flatnonzero(_set_bits(own[:-1] ^ own[1:]) <= _MOST_BITS))
    return np.concatenate(found)


def _join(
    prints: PictureHashes, leader: Numbers, links: Numbers, left: Numbers, right: Numbers, *, settling: bool
) -> None:
    """In each run of linked neighbours, the best takes in those that resemble it."""
    starts = np.flatnonzero(np.diff(links, prepend=-2) > 1)
    best = np.repeat(np.minimum.reduceat(np.minimum(left, right), starts), np.diff(starts, append=len(links)))
    rows, best = np.concatenate([right, left[starts]]), np.concatenate([best, best[starts]])
    taken = (rows != best) & _similar(prints, rows, best)
    if settling:
        taken &= np.bincount(leader, minlength=len(leader))[rows] == 1
    leader[rows[taken]] = best[taken]
    # Their followers go with them if they resemble the new leader too, and are otherwise free again.
    moved = np.flatnonzero(leader[leader] != leader)
    new = leader[leader[moved]]
    leader[moved] = np.where(_similar(prints, moved, new), new, moved)


def _similar(prints: PictureHashes, one: Numbers, other: Numbers) -> NDArray[np.bool_]:
    verdicts = np.zeros(len(one), dtype=bool)
    for start in range(0, len(one), _PAIRS_AT_ONCE):
        part = slice(start, start + _PAIRS_AT_ONCE)
        first, second = (
            PictureHashes._make(values.take(rows[part], axis=0) for values in prints) for rows in (one, other)
        )
        set_bits = _set_bits(first.hashes) + _set_bits(second.hashes)
        same_shapes = _set_bits(first.hashes ^ second.hashes) <= np.minimum(
            _MOST_BITS, _MOST_SHARE_OF_SET_BITS * set_bits
        )
        longer = np.maximum(first.seconds, second.seconds)
        same_length = np.abs(first.seconds - second.seconds) <= _SECONDS + _SHARE_OF_SECONDS * longer
        verdicts[part] = (
            same_shapes & same_length & (first.files != second.files) & _same_look(first.sketches, second.sketches)
        )
    return verdicts


def _same_look(one: NDArray[np.uint8], other: NDArray[np.uint8]) -> NDArray[np.bool_]:
    """The hash knows neither colour nor brightness, and little of a small change."""
    one, other = (sketches.reshape(len(sketches), -1, SKETCH_BYTES) for sketches in (one, other))
    high, low = np.maximum(one, other), np.minimum(one, other)
    greys, colours = np.split(high - low, [SKETCH_GREYS], axis=2)
    span = high[..., :SKETCH_GREYS].max(2) - low[..., :SKETCH_GREYS].min(2)
    allowed = np.minimum(_MOST_GREY, _GREY_NOISE + _GREY_SHARE_OF_RANGE * span)
    differing = ((greys.max(2) > allowed) | (colours.max(2) > _MOST_COLOUR)).sum(1)
    # At another frame rate, one of a video's frames may fall on the other side of a cut.
    return differing <= (one.shape[1] > 1)


def _set_bits(words: NDArray[np.uint64]) -> NDArray[np.uint16]:
    counts = np.bitwise_count(words).astype(np.uint16)
    return counts[:, 0] + counts[:, 1] + counts[:, 2] + counts[:, 3]
