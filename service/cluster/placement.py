"""Chooses a node connect_to Ray, and reserves a job's share of it. Runs in the broker."""

import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version

import ray
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from torchkiln._errors import Code, TorchKilnError
from torchkiln.service.cluster.host import Host
from torchkiln.service.cluster.messages import HostAddress, PlacementRequest
from torchkiln.service.jobs.executor import Interrupted

_NO_NODES_S = 30  # time for a node to start again
_HOST_START_S = 60
_POLL_S = 0.5
_NODE_LABEL = "ray.io/node-id"


@dataclass(frozen=True)
class _Node:
    id: str
    ip: str
    cores: int
    memory_bytes: int


class Placer:
    def __init__(self, *, allow_unconfined: bool) -> None:
        self._allow_unconfined = allow_unconfined
        self._version = version("torchkiln")
        self._actor = ray.remote(Host)
        self._unfit: dict[str, str] = {}  # the reason, by node, until the next discovery
        self._lock = threading.Lock()  # or jobs that want one core would overtake a wider one for ever

    def discover(self) -> list[HostAddress]:
        """Starts a host on each node that has none, and returns those that can take jobs."""
        return self._host_addresses(_working_nodes())

    @contextmanager
    def place(self, request: PlacementRequest, withdrawn: Callable[[], bool]) -> Iterator[HostAddress]:
        nodes_now = partial(self._candidates, request, withdrawn)
        while not request.cores:
            if host_addresses := self._host_addresses(nodes_now()):
                yield min(
                    host_addresses,
                    key=lambda host_address: (host_address.persistent_workers, random.random()),
                )
                return
        while True:
            with self._reserved(request, nodes_now) as node:
                if node and (host_addresses := self._host_addresses([node])):
                    yield host_addresses[0]
                    return

    def _candidates(self, request: PlacementRequest, withdrawn: Callable[[], bool]) -> list[_Node]:
        deadline = time.monotonic() + _NO_NODES_S
        while not withdrawn():
            nodes = _working_nodes()
            if fit := [node for node in nodes if node.id not in self._unfit]:
                return [node for node in fit if node.id not in request.avoid] or fit
            if time.monotonic() > deadline:
                raise self._no_nodes(nodes)
            time.sleep(_POLL_S)
        raise Interrupted

    @contextmanager
    def _reserved(
        self, request: PlacementRequest, nodes_now: Callable[[], list[_Node]]
    ) -> Iterator[_Node | None]:
        """Reserves a placement group. Yields None if the set of nodes changed meanwhile."""
        nodes_now()  # with no nodes, each would otherwise wait out its time in turn
        group = None
        try:
            with self._lock:
                nodes = nodes_now()
                among = {_NODE_LABEL: f"in({','.join(node.id for node in nodes)})"}
                group = placement_group([_bundle(request, nodes)], bundle_label_selector=[among])
                while not group.wait(_POLL_S) and nodes_now() == nodes:
                    pass
            chosen = placement_group_table(group)["bundles_to_node_id"].get(0)
            yield next((node for node in nodes if node.id == chosen), None)
        finally:
            if group is not None:
                remove_placement_group(group)

    def _host_addresses(self, nodes: list[_Node]) -> list[HostAddress]:
        asked = {node: self._host(node).address.remote() for node in nodes}
        deadline = time.monotonic() + _HOST_START_S
        host_addresses = []
        for node, answer in asked.items():
            try:
                host_address = HostAddress.model_validate_json(
                    ray.get(answer, timeout=max(0, deadline - time.monotonic()))
                )
            except (ray.exceptions.RayError, ValueError) as error:
                self._unfit[node.id] = f"its host did not start: {str(error).strip().splitlines()[-1]}"
                continue
            if fault := self._fault(host_address):
                self._unfit[node.id] = fault
            else:
                self._unfit.pop(node.id, None)
                host_addresses.append(host_address)
        return host_addresses

    def _host(self, node: _Node) -> ray.actor.ActorHandle:
        return self._actor.options(
            name=f"host-{self._version}-{node.id}",
            get_if_exists=True,
            lifetime="detached",
            num_cpus=0,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node.id, soft=False),
        ).remote(node.id, node.ip, node.cores)

    def _fault(self, host_address: HostAddress) -> str | None:
        if host_address.version != self._version:
            return f"it has TorchKiln {host_address.version}, not {self._version}"
        if host_address.protections.missing and not self._allow_unconfined:
            return f"it cannot confine workers ({'; '.join(host_address.protections.missing)})"
        return None

    def _no_nodes(self, nodes: list[_Node]) -> TorchKilnError:
        reasons = "".join(f" {node.ip}: {self._unfit.get(node.id)}." for node in nodes[:5])
        return TorchKilnError(
            f"The cluster has had no node that can take a job for {_NO_NODES_S} s.{reasons}",
            code=Code.NO_NODES,
            hint="Start one with torchkiln node, and post the job again.",
        )


def _working_nodes() -> list[_Node]:
    nodes = (
        _Node(each["NodeID"], each["NodeManagerAddress"], int(has.get("CPU", 0)), int(has.get("memory", 0)))
        for each in ray.nodes()
        if each["Alive"] and (has := each["Resources"])
    )
    return sorted((node for node in nodes if node.cores), key=lambda node: node.id)


def _bundle(request: PlacementRequest, nodes: list[_Node]) -> dict[str, float]:
    """The resources to reserve, capped at those of the largest node."""
    cores = min(request.cores, max(node.cores for node in nodes))
    memory = min(request.memory_bytes, max(node.memory_bytes for node in nodes if node.cores >= cores))
    return {"CPU": cores, "memory": memory}
