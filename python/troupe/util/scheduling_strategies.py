"""Values of the option `scheduling_strategy`."""

from dataclasses import dataclass

from ..errors import Refused
from .placement_group import PlacementGroup


@dataclass
class PlacementGroupSchedulingStrategy:
    placement_group: PlacementGroup | None
    placement_group_bundle_index: int = -1
    placement_group_capture_child_tasks: bool | None = None

    def __post_init__(self) -> None:
        if self.placement_group_capture_child_tasks:
            raise Refused(
                "troupe does not support placement_group_capture_child_tasks; pass the group to the task"
            )


@dataclass
class NodeAffinitySchedulingStrategy:
    node_id: str
    soft: bool = False

    def __post_init__(self) -> None:
        if self.soft:
            raise Refused("troupe does not support soft=True of NodeAffinitySchedulingStrategy")
