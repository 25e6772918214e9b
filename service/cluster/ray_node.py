"""Starts Ray's own processes on this machine. Import it only once `network.QUIET` is set.

`ray start --head` always runs Ray's API server. Even with the dashboard and usage statistics off, that
probes the clouds' metadata addresses and reports to Ray's makers that statistics are off. No flag stops it,
so this starts a node without it. That takes Ray's private classes, which is why its version is pinned.
"""

import os
import tempfile
from pathlib import Path
from typing import Any
from unittest.mock import patch

from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._private.services import find_gcs_addresses
from ray.exceptions import AuthenticationError

from torchkiln._errors import Code, TorchKilnError
from torchkiln.service.cluster.network import HeadRoute
from torchkiln.service.core.settings import MB, split_address

_CONFIG = {
    "enable_metrics_collection": False,
    "enable_worker_prestart": False,
    "prestart_worker_first_driver": False,
}
_OBJECT_STORE_BYTES = 80 * MB  # Ray's minimum. Files do not pass through it.


class _QuietNode(Node):  # type: ignore[misc]
    def start_api_server(self, **_: Any) -> None:
        pass

    def start_raylet(self, *arguments: Any) -> None:
        """As if Ray had no extras: with them, its agent polls the machine and takes jobs by HTTP."""
        with patch("ray._private.utils.get_dashboard_dependency_error", return_value=ImportError()):
            super().start_raylet(*arguments)


def require_token() -> None:
    try:
        ensure_token_if_auth_enabled(None, create_token_if_missing=False)
    except AuthenticationError:
        raise TorchKilnError(
            "The cluster needs a token, since whoever reaches Ray can run programs on it.",
            code=Code.NO_TOKEN,
            hint="Set RAY_AUTH_TOKEN to the same secret on every node and server.",
        ) from None


def start_node(route: HeadRoute, *, head: bool, cores: int, memory_mb: int) -> Node:
    """Its processes die with the thread that calls this."""
    role = (
        {"gcs_server_port": split_address(route.head)[1], "_system_config": dict(_CONFIG)}
        if head
        else {"gcs_address": route.head}
    )
    parameters = RayParams(
        node_ip_address=route.own_ip,
        temp_dir=str(Path(os.environ.get("RAY_TMPDIR") or tempfile.gettempdir(), "ray")),  # not the head's
        num_cpus=cores,
        num_gpus=0,
        resources={"TPU": 0},  # Ray asks a metadata address about any that it finds
        memory=memory_mb * MB,
        object_store_memory=_OBJECT_STORE_BYTES,
        include_dashboard=False,
        include_log_monitor=False,
        no_monitor=True,
        **role,
    )
    return _QuietNode(parameters, head=head, shutdown_at_exit=False, spawn_reaper=True)


def has_node_here(route: HeadRoute) -> bool:
    return route.head in find_gcs_addresses()
