"""Running the user's `transform` on one sample, with random draws that belong to that sample."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from packlake._errors import PacklakeError
from packlake._load.caches.bound import BoundCache
from packlake._load.column import BATCH_KEYS
from packlake._plan.draws import Draws

Transform = Callable[[dict[str, Any], np.random.Generator], dict[str, Any]]

_DRAWING = {"rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like", "bernoulli", "binomial"}
_DRAWING |= {"multinomial", "normal", "poisson", "_sample_dirichlet", "_standard_gamma", "bernoulli_", "cauchy_"}
_DRAWING |= {"exponential_", "geometric_", "log_normal_", "normal_", "random_", "uniform_"}
# Watching every Python call slows a transform down, so only its first samples are watched.
_WATCHED_SAMPLES = 64


class SeededTransform:
    """A user's transform, and the checks on what it does."""

    def __init__(self, function: Transform) -> None:
        self._function, self._samples = function, 0

    def apply(self, sample: dict[str, Any], draws: Draws) -> dict[str, Any]:
        """Return the sample as the transform leaves it, without its id."""
        sample_id, pixels = sample["id"], sample.get("pixels")
        shape = None if pixels is None else pixels.shape
        self._samples += 1
        try:
            rng = draws.generator("transform")
            with SeededTorchRandom(draws), _watched() if self._samples <= _WATCHED_SAMPLES else nullcontext():
                result = self._function(sample, rng)
        except Exception as error:
            error.add_note(f'The transform raised this for the sample "{sample_id}".')
            raise
        _check_result(result, sample_id, shape)
        return {key: value for key, value in result.items() if key != "id"}


class SeededTorchRandom(TorchFunctionMode):
    """A context in which, on this thread, torch's random functions follow these draws and not the global generator."""

    def __init__(self, draws: Draws) -> None:
        self._draws, self._generators = draws, dict[torch.device, torch.Generator]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in _DRAWING and kwargs.get("generator") is None:
            tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)]
            device = torch.device(kwargs.get("device") or (tensors[0].device if tensors else "cpu"))
            if device not in self._generators:
                seed = int.from_bytes(self._draws.digest(b"torch"), "little")
                self._generators[device] = torch.Generator(device).manual_seed(seed)
            kwargs = kwargs | {"generator": self._generators[device]}
        return func(*args, **kwargs)


@contextmanager
def _watched() -> Iterator[None]:
    """Refuse, on this thread, the uses of process-wide generators that no sample's own generator can serve."""
    if sys.getprofile():  # a profiler is at work
        yield
        return
    sys.setprofile(_refuse_shared_generators)
    try:
        yield
    finally:
        sys.setprofile(None)


def _refuse_shared_generators(frame: FrameType, event: str, _: object) -> None:
    module = frame.f_globals.get("__name__") if event == "call" else None
    if module == "torch.random" and frame.f_code.co_name in ("manual_seed", "set_rng_state"):
        raise PacklakeError(
            f"The transform calls torch.{frame.f_code.co_name}, which would reset the model's generator and not the "
            "sample's. To change several pictures alike, give them to one torchvision.transforms.v2 call, or draw the "
            "parameters once."
        )
    if module == "random" and frame.f_back and frame.f_back.f_globals.get("__name__", "").startswith("torchvision."):
        raise PacklakeError(
            "The transform uses a torchvision class that draws from Python's random module, so a resumed run could "
            "not repeat it. Take RandomChoice and RandomOrder from torchvision.transforms.v2."
        )


def check_beside_caches(result: dict[str, Any], sample_id: str, caption: str, caches: Iterable[BoundCache]) -> None:
    """Refuse a transform's result that does not go with the sample's cached entries. `caption` is what it was given."""
    for bound in caches:
        if bound.name in result:
            raise PacklakeError(f'The transform added "{bound.name}", which names a cache. Choose another key.')
        if "caption" in bound.given and result["caption"] != caption:
            raise PacklakeError(
                f'The transform changed the caption of "{sample_id}", so its entry in the cache '
                f'"{bound.name}" would not belong to it. Change captions with Captions, or in SQL.'
            )


def _check_result(result: object, sample_id: str, shape: torch.Size | None) -> None:
    """Raise unless a transform has returned a sample whose `pixels` still have this shape."""
    if result is None:
        raise PacklakeError(
            f'The transform returned None for the sample "{sample_id}". End it with `return sample`. A transform '
            "cannot drop samples, since ranks would fall out of step: leave them out in the selection's SQL."
        )
    if not isinstance(result, dict) or not isinstance(result.get("caption"), str):
        raise PacklakeError('The transform must return the sample: a dict with "pixels" and the text "caption".')
    given = ("caption", "id") if shape is None else ("caption", "id", "pixels")
    if clashes := [key for key in result if key in BATCH_KEYS and key not in given]:
        raise PacklakeError(f'The transform added "{clashes[0]}", which the batch already has. Choose another key.')
    pixels = result.get("pixels")
    if shape and not (isinstance(pixels, torch.Tensor) and pixels.dtype == torch.uint8 and pixels.shape == shape):
        raise PacklakeError(
            f'The transform must leave "pixels" a uint8 tensor of shape {tuple(shape)}. '
            "Use size=, dtype= and normalize= for those changes, or add a new key to the sample."
        )
