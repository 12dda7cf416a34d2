"""Grouping near-duplicates by their perceptual hashes, in a fixed number of sorts whatever the pictures are.

A group's *leader* is its best picture. Each pass sorts the leaders by another sample of their hashes' bits, so that
similar ones come to lie side by side. A picture joins a group only if it resembles that group's leader itself, so
similarity never chains.
"""

from __future__ import annotations

import hashlib
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from packlake._media.measures import SKETCH_BYTES, SKETCH_GREYS
from packlake._plan.arrays import Ints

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
    """What `measure` found out about the look of n images, or of n videos."""

    hashes: NDArray[np.uint64]
    """(n, 4): the perceptual hashes, of 256 bits each."""
    sketches: NDArray[np.uint8]
    """(n, frames × SKETCH_BYTES): a few greys and colours of each."""
    seconds: NDArray[np.float32]
    files: NDArray[np.int64]
    """The checksum of each one's file. Different ranges of one file may look alike, and are no copies of each other."""


def group_leaders(pictures: PictureHashes) -> Ints:
    """Return for each row the leader of its group, which is the group's first row. So give the rows best first."""
    count = len(pictures.hashes)
    leader = np.arange(count)
    # Rows with equal keys stay in this order, which brings copies together among pictures that share one hash.
    weights = np.frombuffer(hashlib.shake_128(b"weights").digest(pictures.sketches.shape[1]), np.uint8)
    by_look = np.argsort(
        np.einsum("ij,j->i", pictures.sketches, weights.astype(np.int32), dtype=np.int32), kind="stable"
    )
    hashes = pictures.hashes.take(by_look, axis=0)
    words, active = np.ascontiguousarray(hashes.T), np.arange(count, dtype=np.uint64)
    for number in range(_PASSES if count > 1 else 0):
        places = _sorted_for_pass(words, active, number)
        links = _close_to_next(hashes, places)
        links = links[_similar(pictures, by_look[places[links]], by_look[places[links + 1]])]
        links = links[(links + number // 2) % _SHORT_RUN != 0] if number % 2 else links
        if len(links):
            left, right = by_look[places[links]], by_look[places[links + 1]]
            _join(pictures, leader, links, left, right, settling=number >= _PASSES - _SETTLING_PASSES)
            active = np.flatnonzero(leader[by_look] == by_look).view(np.uint64)
    return leader


def _sorted_for_pass(words: NDArray[np.uint64], active: NDArray[np.uint64], number: int) -> Ints:
    """Return the `active` places, sorted by the bits that the pass with this number samples.

    Each bit of the key comes from one of the hash's four words. The place rides in the low bits, so there are no ties.
    """
    first_mask, second_mask, *turns = np.frombuffer(hashlib.shake_128(b"%d" % number).digest(48), "<u8")
    low = np.uint64((1 << words.shape[1].bit_length()) - 1)
    keys = np.empty(len(active), np.uint64)
    for start in range(0, len(active), _PAIRS_AT_ONCE):
        places = active[start : start + _PAIRS_AT_ONCE]
        key = places.copy()
        masks = (
            first_mask & second_mask,
            first_mask & ~second_mask,
            ~first_mask & second_mask,
            ~first_mask & ~second_mask,
        )
        for word, mask, turn in zip(words, masks, turns, strict=True):
            bits, shift = word.take(places.view(np.int64)), turn % np.uint64(63) + np.uint64(1)
            key |= (bits << shift | bits >> (np.uint64(64) - shift)) & (mask & ~low)
        keys[start : start + len(places)] = key
    keys.sort()
    keys &= low
    return keys.view(np.int64)


def _close_to_next(hashes: NDArray[np.uint64], places: Ints) -> Ints:
    """Return the positions in `places` whose hash differs from the next one's by few bits."""
    links = []
    for start in range(0, len(places), _PAIRS_AT_ONCE):
        neighbours = hashes.take(places[start : start + _PAIRS_AT_ONCE + 1], axis=0)
        links.append(start + np.flatnonzero(_set_bits(neighbours[:-1] ^ neighbours[1:]) <= _MOST_BITS))
    return np.concatenate(links)


def _join(pictures: PictureHashes, leader: Ints, links: Ints, left: Ints, right: Ints, *, settling: bool) -> None:
    """Update `leader`, so that in each run of linked neighbours the best takes in those that resemble it."""
    starts = np.flatnonzero(np.diff(links, prepend=-2) > 1)
    best = np.repeat(np.minimum.reduceat(np.minimum(left, right), starts), np.diff(starts, append=len(links)))
    rows, best = np.concatenate([right, left[starts]]), np.concatenate([best, best[starts]])
    taken = (rows != best) & _similar(pictures, rows, best)
    if settling:
        taken &= np.bincount(leader, minlength=len(leader))[rows] == 1
    leader[rows[taken]] = best[taken]
    # Their followers go with them if they resemble the new leader too, and are otherwise free again.
    moved = np.flatnonzero(leader[leader] != leader)
    new = leader[leader[moved]]
    leader[moved] = np.where(_similar(pictures, moved, new), new, moved)


def _similar(pictures: PictureHashes, left: Ints, right: Ints) -> NDArray[np.bool_]:
    """Say for each pair of rows whether they are near-duplicates: in shapes, look and length, and in two files."""
    verdicts = np.zeros(len(left), dtype=bool)
    for start in range(0, len(left), _PAIRS_AT_ONCE):
        chunk = slice(start, start + _PAIRS_AT_ONCE)
        first, second = (
            PictureHashes._make(values.take(rows[chunk], axis=0) for values in pictures) for rows in (left, right)
        )
        set_bits = _set_bits(first.hashes) + _set_bits(second.hashes)
        same_shapes = _set_bits(first.hashes ^ second.hashes) <= np.minimum(
            _MOST_BITS, _MOST_SHARE_OF_SET_BITS * set_bits
        )
        longer = np.maximum(first.seconds, second.seconds)
        same_length = np.abs(first.seconds - second.seconds) <= _SECONDS + _SHARE_OF_SECONDS * longer
        verdicts[chunk] = (
            same_shapes & same_length & (first.files != second.files) & _same_look(first.sketches, second.sketches)
        )
    return verdicts


def _same_look(left: NDArray[np.uint8], right: NDArray[np.uint8]) -> NDArray[np.bool_]:
    """Compare sketches, since the hash knows neither colour nor brightness, and little of a small change."""
    left, right = (sketches.reshape(len(sketches), -1, SKETCH_BYTES) for sketches in (left, right))
    high, low = np.maximum(left, right), np.minimum(left, right)
    greys, colours = np.split(high - low, [SKETCH_GREYS], axis=2)
    span = high[..., :SKETCH_GREYS].max(2) - low[..., :SKETCH_GREYS].min(2)
    allowed = np.minimum(_MOST_GREY, _GREY_NOISE + _GREY_SHARE_OF_RANGE * span)
    differing = ((greys.max(2) > allowed) | (colours.max(2) > _MOST_COLOUR)).sum(1)
    # At another frame rate, one of a video's frames may fall on the other side of a cut.
    return differing <= (left.shape[1] > 1)


def _set_bits(words: NDArray[np.uint64]) -> NDArray[np.uint16]:
    counts = np.bitwise_count(words).astype(np.uint16)
    return counts[:, 0] + counts[:, 1] + counts[:, 2] + counts[:, 3]
