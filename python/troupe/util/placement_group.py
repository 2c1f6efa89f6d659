"""Placement groups: equal bundles of CPUs and GPUs, which are reserved all at once."""

import json
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .._remote import current
from .._remote.objects import wait
from .._remote.placement import Demand
from .._remote.references import ObjectRef, Packed, has_failed, pack_error
from ..errors import Error, Refused
from ..exceptions import TaskUnschedulableError

STRATEGIES = "PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"
FIRST_POLL_S, LAST_POLL_S = 0.005, 0.5


@dataclass(frozen=True)
class PlacementGroup:
    id: int
    bundle_count: int
    _cpus: float
    _gpus: float

    @property
    def bundle_specs(self) -> list[dict[str, float]]:
        amounts = ("CPU", self._cpus), ("GPU", self._gpus)
        return [{name: amount for name, amount in amounts if amount} for _ in range(self.bundle_count)]

    def ready(self) -> ObjectRef["PlacementGroup"]:
        ref: ObjectRef[PlacementGroup] = ObjectRef()
        threading.Thread(target=self._await_seats, args=[ref], daemon=True).start()
        return ref

    def wait(self, timeout_seconds: float = 30) -> bool:
        ready, _ = wait([self.ready()], timeout=timeout_seconds)
        return bool(ready) and not has_failed(ready[0].value)

    def _await_seats(self, ref: ObjectRef["PlacementGroup"]) -> None:
        runtime, seconds = current.require(), FIRST_POLL_S
        value: Packed
        try:
            while (status := json.loads(runtime.messenger.peer.status(self.id))[0])["state"] == "queued":
                time.sleep(seconds)
                seconds = min(2 * seconds, LAST_POLL_S)
            if status["state"] != "running":
                raise TaskUnschedulableError(f"placement group {self.id} has ended: {status.get('error')}")
            value = runtime.serializer.pack(self)
        except Error as problem:
            value = pack_error(problem)
        if not runtime.messenger.is_closed:
            runtime.messenger.run(ref.resolve, value)

    def check_fit(self, cpus: float, gpus: float, index: int) -> None:
        if not -1 <= index < self.bundle_count:
            raise Refused(
                f"placement_group_bundle_index: the group has {self.bundle_count} bundles, found {index}"
            )
        if cpus > self._cpus or gpus > self._gpus:
            raise Refused(f"{cpus:g} CPUs and {gpus:g} GPUs do not fit in a bundle of {self.bundle_specs[0]}")


def placement_group(
    bundles: Sequence[Mapping[str, float]],
    strategy: str = "PACK",
    name: str = "",
    lifetime: str | None = None,
) -> PlacementGroup:
    """It lasts until it is removed or the program ends, unless its `lifetime` is "detached". `name` has no
    effect."""
    if strategy not in STRATEGIES:
        raise Refused(f"strategy: expected one of {', '.join(STRATEGIES)}, found {strategy!r}")
    if lifetime not in (None, "detached"):
        raise Refused(f'lifetime: expected None or "detached", found {lifetime!r}')
    for resource in {resource for bundle in bundles for resource in bundle} - {"CPU", "GPU"}:
        raise Refused(f"troupe does not support the resource {resource!r} in a bundle, but only CPU and GPU")

    sizes = {(float(bundle.get("CPU", 0)), float(bundle.get("GPU", 0))) for bundle in bundles}
    if len(sizes) > 1:
        raise Refused("troupe does not support bundles that differ; make each as large as the largest")
    cpus, gpus = next(iter(sizes), (0.0, 0.0))
    if not (0 <= cpus <= 1 << 20 and gpus >= 0 and gpus % 1 == 0 and cpus + gpus > 0):
        raise Refused(f"bundles: expected at least one, with some CPUs or whole GPUs, found {bundles!r}")

    runtime = current.require()
    job = runtime.spawn(
        Demand(cpus, gpus, strategy.lower()), None, 0 if lifetime else runtime.program.lease, len(bundles)
    )
    return PlacementGroup(job, len(bundles), cpus, gpus)


def remove_placement_group(placement_group: PlacementGroup) -> None:
    """Kills its actors and tasks."""
    current.require().messenger.peer.cancel(placement_group.id, "it was removed", 0, True)
