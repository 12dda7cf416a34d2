"""The report that `Dataset.explain` returns, and its text."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from packlake._errors import counted

_BAR = 30
_VALUES_SHOWN = 40


@dataclass(frozen=True, repr=False)
class Explanation:
    """An Explanation accounts for one epoch over all ranks. `selected` = `used` + `resting` + the sum of `left_out`."""

    epoch: int
    """The epoch that is described."""
    selected: int
    """Rows that the selection has."""
    used: int
    """Rows that the epoch holds at least once."""
    resting: int
    """Rows whose turn comes in another epoch, because of a mix weight or a repeat below 1."""
    left_out: dict[str, int]
    """Reason → rows."""
    samples: int
    """What the batches hold, without padding: each window and each repeat counts."""
    repeated: int
    """Samples beyond the first of a row (or of a window), as `repeat` or a mix weight asks."""
    buckets: dict[str, int]
    """Bucket → samples. With `per="batch"`, each part has buckets of its own."""
    parts: list[int]
    """Samples from each part of the mix."""
    cropped: float
    """The mean share of a picture that the crop cuts away. With `Zoom` it is measured on some thousand samples."""
    bars: float
    """The mean share of an output that `crop="pad"` leaves empty."""
    upscaled: int
    """Rows that are smaller than their output."""
    without_caption: int
    """Rows that have no caption."""
    captions: dict[str, float]
    """Column → the expected share of samples with its text; also "(dropout)", "(none)" and "(trigger only)"."""
    padding: int
    """Repeats that only fill a batch or a step."""
    filled: float | None
    """With `Tokens`, the mean share of the budget that a batch fills, without the batches that are padding."""
    steps: int
    """Batches for each rank."""
    world_size: int
    """The number of ranks."""
    requests: int
    """About how many requests object storage gets under the default shuffle, without a disk cache."""
    requests_in_blocks: int
    """The same with `shuffle="blocks"`."""
    advice: str | None
    """Says so if `shuffle="blocks"` would pay."""
    frozen: bool
    """Whether every other epoch is the same."""

    by: dict[Any, dict[str, int]]
    """With `explain(by=column)`: each value → its selected `rows` and its `samples`, the most rows first."""

    _fuller: str
    """Names a budget of tokens that the batches would fill better."""
    _by_column: str | None
    _by_bucket: dict[str, tuple[int, float]]
    """Bucket → its batch size, or with `Tokens` those of a sample, and the share that the crop cuts away."""

    def __repr__(self) -> str:
        return self._text({})

    def _text(self, examples: Mapping[str, Sequence[str]]) -> str:
        """Return the printed summary. `examples` has some ids for each reason to leave rows out."""
        which = "Every epoch" if self.frozen else f"Epoch {self.epoch}"
        lines = [
            f"{which}: {counted(self.steps, 'step')} on {counted(self.world_size, 'rank')}, "
            f"{counted(self.samples, 'sample')} ({self.repeated:,} of them repeats), {self.padding:,} of padding",
            f"{self.cropped:.1%} of the pixels cropped away, {counted(self.upscaled, 'row')} upscaled, "
            f"{self.without_caption:,} without caption",
            *[f'{self.bars:.1%} of the output is bars, from crop="pad"'] * (self.bars > 0),
            "Captions: " + ", ".join(f"{share:.1%} {name}" for name, share in self.captions.items()),
        ]
        if self.filled is not None:
            lines.append(f"Batches fill {self.filled:.1%} of their tokens{self._fuller}")
        if len(self.parts) > 1:
            lines.append("Samples by part: " + ", ".join(f"{samples:,}" for samples in self.parts))
        if self.requests:
            lines.append(
                self.advice
                or f"Requests to object storage: about {self.requests:,} with shuffle=True, "
                f'and {self.requests_in_blocks:,} with shuffle="blocks"'
            )
        wide = max(14, *map(len, self.buckets))
        lines += [
            "",
            f"{'bucket':>{wide}} {'batch' if self.filled is None else 'tokens':>6} {'cropped':>8} {'samples':>11}",
        ]
        most = max(1, *self.buckets.values())
        for name, samples in self.buckets.items():
            batch_size, cropped = self._by_bucket[name]
            bar = "█" * -(-_BAR * samples // most)
            lines.append(f"{name:>{wide}} {batch_size:>6,} {cropped:>8.1%} {samples:>11,} {bar}")
        lines += ["", *self._value_lines()] if self.by else []
        resting = f", {self.resting:,} waiting for their turn in another epoch" if self.resting else ""
        lines += ["", f"Of {counted(self.selected, 'selected row')}, {self.used:,} used{resting}"]
        for reason, rows in self.left_out.items():
            lines += [f"  {rows:,} left out: {reason}", *(f"    {name}" for name in examples.get(reason, ()))]
        return "\n".join(lines)

    def _value_lines(self) -> list[str]:
        """Return the table of `by`, without the middle if it is long."""
        names = ["NULL" if value is None else " ".join(str(value).split())[:40] for value in self.by]
        wide = max(14, len(str(self._by_column)), *map(len, names))
        lines = [
            f"{name:>{wide}} {rows:>11,} {samples:>11,} {samples / max(1, self.samples):>7.1%} {samples / rows:>8.2f}"
            for name, (rows, samples) in zip(names, map(dict.values, self.by.values()), strict=True)
        ]
        if len(lines) > _VALUES_SHOWN + 1:
            half = _VALUES_SHOWN // 2
            lines[half:-half] = [f"{'…':>{wide}} {len(lines) - _VALUES_SHOWN:,} more values"]
        return [f"{self._by_column:>{wide}} {'rows':>11} {'samples':>11} {'share':>7} {'per row':>8}", *lines]
