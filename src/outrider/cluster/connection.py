"""Reaching Ray, and sharing its cores among engines."""

import contextlib
import dataclasses
import functools
import logging
import os
import socket
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock
from urllib.parse import urlsplit

from outrider.engine.engine import Engine
from outrider.errors import OutriderError, first_line, needs_extra, optional_number
from outrider.models.model import Model
from outrider.runners.hardware.machine import usable_cores, usable_memory

log = logging.getLogger("outrider")

Recipe = functools.partial[Engine]

_TIMEOUT = 5  # seconds for an address to answer; Ray's own retries go on for minutes
_LOCAL = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # loopback only


class Share(NamedTuple):
    engines: int
    recipe: Recipe  # with its threads set
    resources: dict[str, Any]  # of each engine, as Ray's options


@contextlib.contextmanager
def connected(address: str, recipe: Recipe, engines: int | None) -> Iterator[Share]:
    """Ray reads its settings as it is imported, so import the rest of it inside."""
    threads = optional_number("threads", recipe.keywords["threads"], 1, 1024)
    options: dict[str, Any] = {}
    if address == "local":
        os.environ.update(
            _LOCAL | {name: os.environ[name] for name in _LOCAL if name in os.environ}
        )
        cores = max(usable_cores(), (engines or 1) * (threads or 1))
        options = {"num_cpus": cores, "include_dashboard": False}
    elif address != "auto":
        _knock(address)
    with needs_extra("cluster", "--ray"):
        import ray
    try:
        # A local Ray's API server asks the clouds' metadata addresses where it runs, even with the
        # dashboard and usage statistics off. Nothing here needs it, and no option leaves it out.
        with mock.patch("ray._private.node.Node.start_api_server"):
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
    except Exception as error:  # Ray raises many kinds here
        raise OutriderError(f"Cannot reach Ray at {address}: {first_line(error)}.") from error
    try:
        alive = [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
        nodes = [cores for node in alive if (cores := int(node["Resources"].get("CPU", 0)))]
        yield _share(nodes, recipe, engines, threads)
    except ray.exceptions.RayError as error:
        reason = first_line(getattr(error, "cause", None) or error)
        raise OutriderError(f"Ray failed: {reason}.") from error
    finally:
        ray.shutdown()


def _knock(address: str) -> None:
    try:
        parts = urlsplit(f"//{address}")
        if not parts.port or not parts.hostname or "/" in address:
            raise ValueError("--ray takes local, auto or the head's host:port")
        socket.create_connection((parts.hostname, parts.port), _TIMEOUT).close()
    except (OSError, ValueError) as error:
        raise OutriderError(f"Cannot reach Ray at {address}: {first_line(error)}.") from error


def _share(nodes: list[int], recipe: Recipe, engines: int | None, threads: int | None) -> Share:
    """By default each node gets one engine, so that it holds and reads the weights once."""
    per_node = -(-(engines or 1) // max(1, len(nodes)))
    threads = threads or max(1, min(nodes, default=1) // per_node)
    room = sum(cores // threads for cores in nodes)
    if (engines := engines or max(1, room)) > room:
        log.warning(
            "The cluster has room for %d of %d engines. The rest wait for it.", room, engines
        )
    (model,) = recipe.args
    if os.path.exists(model.name):  # a worker starts in another folder
        model = dataclasses.replace(model, source=os.path.abspath(model.name))
    resources = {"num_cpus": threads, "num_gpus": int((model.device or "").startswith("cuda"))}
    options: dict[str, Any] = recipe.keywords | {"threads": threads}
    on_one_node = min(engines, max(nodes, default=0) // threads)
    if on_one_node > 1 and not options.get("kv_memory") and not resources["num_gpus"]:
        shared = functools.partial(_one_of_several, on_one_node, model, **options)
        return Share(engines, shared, resources)
    return Share(engines, functools.partial(recipe.func, model, **options), resources)


def _one_of_several(on_one_node: int, model: Model, **options: Any) -> Engine:
    """Half of a node's free memory is for weights, and its engines share the other half."""
    options["kv_memory"] = usable_memory() // 2 // on_one_node
    return Engine(model, **options)
