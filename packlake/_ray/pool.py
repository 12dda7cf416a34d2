"""The pool of workers that fills a Ray cluster, and gives their results in the order of the tasks.

Ray restarts an actor that dies and runs its tasks again. Each is tied to its machine: with the cluster full, one that
had lost its machine would otherwise wait for a place for ever. Tied, it fails, and the others take its tasks.
"""

from __future__ import annotations

import math
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from packlake._common.version import __version__
from packlake._errors import PacklakeError, check_number, counted
from packlake._lake.store.storage import PROBE_PREFIX, Storage
from packlake._ray.modules import user_modules
from packlake._ray.pickling import pickled
from packlake._ray.worker import PickledWork, RayWorker, TaskReply

# Threads of one process share the GIL, so a large machine gets several workers.
_CPUS_PER_WORKER = 4
_UNFINISHED_PER_WORKER = 2
# Results wait for earlier ones, so this many tasks per worker bound the memory when one task is slow.
_UNDELIVERED_PER_WORKER = 4
# How often Ray runs a task again on a restarted actor, and how often a task then moves to another actor.
_RETRIES = 3
_MOST_MOVES = 2
_FIRST_WORKER_SECONDS, _NEXT_WORKER_SECONDS = 120.0, 15.0


class Placement(NamedTuple):
    """Where one worker runs: Ray's id of the machine, its address, and the worker's share of its CPUs."""

    node: str
    host: str
    cpus: int


@dataclass(eq=False)
class _Actor:
    """The driver's handle on one `RayWorker`."""

    handle: Any
    placement: Placement
    unfinished: int = 0
    """How many tasks it has been given and has not answered."""


@dataclass(eq=False)
class _PendingTask:
    """A pickled task whose result the caller has not taken yet."""

    task: bytes
    moves: int = 0
    outcome: TaskReply | PacklakeError | None = None


def plan_placements(nodes: Iterable[Mapping[str, Any]], gpus: float) -> list[Placement]:
    """Place as many workers as fit on Ray's `nodes`, each with `gpus`. A machine's workers share its CPUs evenly."""
    gpus = check_number("gpus", gpus)
    if 0 < gpus < 0.01 or (gpus > 1 and not gpus.is_integer()):
        raise PacklakeError(f"A worker cannot have {gpus:g} GPUs. Give a whole number, or a fraction such as 0.5.")
    placements, most_gpus = [], 0
    for node in (node for node in nodes if node["Alive"]):
        cpus, node_gpus = (int(node["Resources"].get(name, 0)) for name in ("CPU", "GPU"))
        most_gpus = max(most_gpus, node_gpus)
        if not gpus:
            count = math.ceil(cpus / _CPUS_PER_WORKER)
        else:
            count = node_gpus * int(1 / gpus) if gpus < 1 else node_gpus // int(gpus)
        placements += [Placement(node["NodeID"], node["NodeManagerAddress"], (cpus + n) // count) for n in range(count)]
    if not placements and gpus:
        raise PacklakeError(
            f"Each worker is to have {gpus:g} GPU{'s' * (gpus > 1)}, but the Ray cluster's best machine has "
            f"{counted(most_gpus, 'GPU')}. Ask for fewer, or add a machine that has them."
        )
    if not placements:
        raise PacklakeError("The Ray cluster has no CPUs to work with. Add a machine with `ray start --address`.")
    return placements


class WorkerPool:
    """Runs tasks on a cluster. Its workers start at the first task, and end with the `with` block.

    The arguments are those of `spread.workers`.
    """

    def __init__(self, start: Callable[[], Any], gpus: float, lake: Storage | None) -> None:
        self._placements, self._gpus, self._lake = plan_placements(ray.nodes(), gpus), gpus, lake
        self._start = pickled(start, "The work")
        self._work: Any = None
        self._actors: list[_Actor] = []
        self._running: dict[Any, tuple[_PendingTask, _Actor]] = {}

    def __enter__(self) -> WorkerPool:
        return self

    def __exit__(self, *_: object) -> None:
        for actor in self._actors.copy():
            self._drop(actor)

    def map(self, tasks: Iterable[Any]) -> Iterator[Any]:
        """Yield the tasks' results in order. As in one process, an error comes after the results before it."""
        waiting: deque[_PendingTask] = deque()
        unsent: Iterator[Any] | None = iter(tasks)
        fault: Exception | None = None
        submitted = 0
        while unsent or waiting:
            self._collect(0)
            outcome = waiting[0].outcome if waiting else None
            # Workers get more before the caller gets a result, but tasks that are slow to come do not hold it back.
            if unsent and (not waiting or (self._has_room(len(waiting)) and (not outcome or submitted < 2))):
                try:
                    pending = _PendingTask(pickled(next(unsent), "A task"))
                except Exception as error:
                    unsent, fault = None, None if isinstance(error, StopIteration) else error
                    continue
                if self._work is None:
                    self._start_actors()
                self._submit(pending)
                waiting.append(pending)
                submitted += 1
            elif isinstance(outcome, PacklakeError):
                raise outcome
            elif outcome:
                waiting.popleft()
                submitted = 0
                yield outcome.result()
            else:
                self._collect(None)
        if fault:
            raise fault

    def _has_room(self, undelivered: int) -> bool:
        is_free = any(actor.unfinished < _UNFINISHED_PER_WORKER for actor in self._actors)
        return is_free and undelivered < _UNDELIVERED_PER_WORKER * len(self._actors)

    def _submit(self, pending: _PendingTask, reason: str = "its machines are gone") -> None:
        """Give a task to the least busy actor. If it cannot move again, its outcome is an error with this `reason`."""
        if not self._actors or pending.moves > _MOST_MOVES:
            pending.outcome = PacklakeError(
                f"Ray's workers keep dying ({reason}). Most often they are out of memory; Ray's logs tell. "
                "What was committed is safe; mend the cause and run this again."
            )
            return
        actor = min(self._actors, key=lambda actor: actor.unfinished)
        actor.unfinished += 1
        self._running[actor.handle.run.remote(pending.task, [self._work])] = pending, actor

    def _collect(self, timeout: float | None) -> None:
        """Take the replies that are there, or with no timeout wait for one."""
        references = list(self._running)
        wanted = 1 if timeout is None else len(references)
        for reference in ray.wait(references, num_returns=wanted, timeout=timeout)[0] if references else ():
            pending, actor = self._running.pop(reference)
            actor.unfinished -= 1
            try:
                pending.outcome, pending.task = ray.get(reference), b""
            except RayError as error:
                self._drop(actor)
                pending.moves += 1
                self._submit(pending, f"the last on {actor.placement.host}: {_gist(error)}")

    def _drop(self, actor: _Actor) -> None:
        if actor in self._actors:
            self._actors.remove(actor)
            if ray.is_initialized():
                ray.kill(actor.handle)

    def _start_actors(self) -> None:
        """Start the workers and check them. The pool goes on without those whose place another job holds."""
        self._work = ray.put(PickledWork(self._start, user_modules()))
        remote: Any = ray.remote(max_restarts=-1, max_task_retries=_RETRIES)(RayWorker)
        for placement in self._placements:
            tied = NodeAffinitySchedulingStrategy(placement.node, soft=False)
            options = remote.options(num_cpus=placement.cpus, num_gpus=self._gpus, scheduling_strategy=tied)
            self._actors.append(_Actor(options.remote(max(1, placement.cpus)), placement))
        starting = {actor.handle.version.remote(): actor for actor in self._actors}
        patience = _FIRST_WORKER_SECONDS
        while starting and (ready := ray.wait(list(starting), timeout=patience)[0]):
            actor, patience = starting.pop(ready[0]), _NEXT_WORKER_SECONDS
            if (version := _startup_answer(ready[0], actor)) != __version__:
                raise PacklakeError(
                    f"The Ray worker on {actor.placement.host} has packlake {version}, and this machine {__version__}. "
                    "Install the same version on every machine of the cluster."
                )
        for actor in starting.values():
            self._drop(actor)
        if not self._actors:
            raise PacklakeError(
                f"Ray has found no room for a worker in {_FIRST_WORKER_SECONDS:g} seconds: other jobs hold the "
                f"cluster's {'GPUs or ' if self._gpus else ''}CPUs. `ray status` shows them."
            )
        if self._lake:
            self._check_shared(self._lake)

    def _check_shared(self, lake: Storage) -> None:
        """Raise unless every worker sees a file that is new in the lake. Packs that went to a copy would be lost."""
        name = PROBE_PREFIX + uuid.uuid4().hex
        try:
            lake.create(name).close()
            if lake.is_remote:
                lake.sync(name)
            sent = pickled(lake, "The lake")
            asked = {actor: actor.handle.why_not_visible.remote(sent, name) for actor in self._actors}
            reasons = {
                actor.placement.host: why for actor, answer in asked.items() if (why := _startup_answer(answer, actor))
            }
            was_vacuumed = bool(reasons) and not lake.stat(name)
        finally:
            lake.remove(name)
        if was_vacuumed:
            return self._check_shared(lake)
        for host, reason in reasons.items():
            remedy = (
                "Give every machine the same endpoint and credentials."
                if lake.is_remote
                else "Keep the lake in object storage, or on a filesystem that every machine has at this path."
            )
            raise PacklakeError(f"The Ray worker on {host} cannot see the lake {lake.root}: {reason}. {remedy}")
        return None


def _startup_answer(reference: Any, actor: _Actor) -> Any:
    try:
        return ray.get(reference)
    except RayError as error:
        raise PacklakeError(
            f"The Ray worker on {actor.placement.host} cannot start ({_gist(error)}). "
            f"Every machine of the cluster needs packlake {__version__}."
        ) from None


def _gist(error: Exception) -> str:
    """Return the line of a Ray error that says the most: the first, or the last if it is a traceback."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    return lines[-1 if "Traceback" in str(error) else 0][:200].rstrip(".")
