"""What goes into making a batch, and what comes out of it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from packlake._load.plan.batch_plan import BatchPlan
from packlake._load.plan.plan import Plan
from packlake._load.run.stats import WorkTally
from packlake._load.stages.decode import Decoder
from packlake._load.stages.faults import FailedSample, FaultPolicy
from packlake._load.stages.finish import Batch, PictureFormats, PixelFormat
from packlake._load.stages.transform import SeededTransform
from packlake._media.colour import Colour
from packlake._plan.order.schedule import Position, RankShare
from packlake._plan.order.tokens import Tokens


@dataclass(frozen=True)
class OutputSettings:
    """The settings that shape a batch without changing which rows it holds."""

    pixel_format: PixelFormat
    background: Colour
    transform: SeededTransform | None
    faults: FaultPolicy | None
    """The policy for stand-ins. Without one, a sample that cannot be read is left out of its batch."""
    tokens: Tokens | None = None


@dataclass(frozen=True)
class Pipeline:
    """The plan, the settings and the decoders with which all batches of a pass are made."""

    plan: Plan
    output: OutputSettings
    finished_on_device: bool = False
    """Whether pictures stay uint8, for a `DeviceStage` to finish."""
    device_decoders: tuple[Decoder, ...] = ()
    """Decoders that are tried before the CPU's, and that leave work on `pixels` to the device."""

    @property
    def picture_formats(self) -> PictureFormats:
        """The number formats of `pixels` and of each column of pictures."""
        pixels = self.output.pixel_format
        pictures = {name: bound.column for name, bound in self.plan.columns.items() if bound.is_picture}
        columns = {
            name: pixels if column.mode == "RGB" else PixelFormat(pixels.dtype) for name, column in pictures.items()
        }
        return PictureFormats(pixels, columns, self.plan.has_clips)


class BatchJob(NamedTuple):
    """A batch to make, and the run's position once it is delivered."""

    samples: BatchPlan
    share: RankShare
    after: Position
    holder: object = None
    """An object that keeps the blobs fetched with the batch's block, for as long as the job exists."""


class BatchResult(NamedTuple):
    """A batch that has been made, with the run's position once it is delivered, and what making it took."""

    batch: Batch
    after: Position
    work: WorkTally
    failures: dict[int, list[FailedSample]]
    """The samples that could not be read, by planned row: its own, and then each stand-in that failed too."""
