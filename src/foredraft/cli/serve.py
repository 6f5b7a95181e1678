"""foredraft serve"""

import functools
from dataclasses import replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated, Any

import typer

from foredraft.cli.lazy_torch import hide_torch
from foredraft.cli.options import Shared, with_shared
from foredraft.core.defaults import DEFAULT_MODEL
from foredraft.core.errors import InputError

if TYPE_CHECKING:
    from foredraft.server.models import Served

_NEEDS = {"serve": ("fastapi", "prometheus_client", "python_multipart", "uvicorn"), "ray": ("ray",)}
_TARGET_LOAD = 4


def _server(text: str, *names: str, **bounds: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Server", **bounds)


def _ray(text: str, **bounds: Any) -> Any:
    return typer.Option(help=text, rich_help_panel="Ray", **bounds)


@with_shared
def serve(
    shared: Shared,
    host: Annotated[str, _server("0.0.0.0 opens it to the network.")] = "127.0.0.1",
    port: Annotated[int, _server("0 picks a free one.", min=0, max=65535)] = 8000,
    api_key: Annotated[
        str | None, _server("Clients must send it.", envvar="FOREDRAFT_API_KEY")
    ] = None,
    name: Annotated[str | None, _server("What clients call the model. Default: --model.")] = None,
    speech_model: Annotated[str | None, _server("A Whisper to serve beside it.")] = None,
    max_batch: Annotated[int, _server("The most answers in a pass.", min=1)] = 32,
    max_queue: Annotated[int, _server("The most that wait. Others get a 429.", min=0)] = 256,
    prefix_cache_mb: Annotated[
        int | None, _server("Memory for reusing prefixes. 0 turns reuse off.", min=0)
    ] = None,
    share_drafts: Annotated[
        bool, _server("Let one request's text draft for others.", "--share-drafts")
    ] = False,
    replicas: Annotated[int | None, _ray("Run this many copies on Ray Serve.", min=1)] = None,
    max_replicas: Annotated[int | None, _ray("Add copies under load, up to this.", min=1)] = None,
    target_load: Annotated[
        int, _ray("Requests for each copy, above which more are added.", min=1)
    ] = _TARGET_LOAD,
    ray_address: Annotated[
        str | None, _ray("auto, or a cluster's address. Default: a private instance.")
    ] = None,
) -> None:
    """Answer OpenAI's API over HTTP, with a chat page at /."""
    on_ray = bool(replicas or max_replicas or ray_address)
    _require_extra("ray" if on_ray else "serve")
    if api_key is not None and not (api_key.isascii() and api_key.split() == [api_key]):
        raise InputError("--api-key must be ASCII with no spaces, and not empty. Pick another.")
    replicas = replicas or 1
    if (max_replicas := max_replicas or replicas) < replicas:
        raise InputError("--max-replicas is less than --replicas. Raise it, or leave it out.")
    shared.request()

    from foredraft.core.machine import usable_cores
    from foredraft.server import cluster, local
    from foredraft.server.app import Policy, Service

    policy = Policy(api_key, max_batch, max_queue)
    engine = {
        "max_batch": max_batch,
        "prefix_cache_mb": prefix_cache_mb,
        "share_drafts": share_drafts,
    }
    with local.bound(host, port) as listener:
        if not on_ray:
            service = Service(_load(shared, name, speech_model, engine), policy)
            return local.run(service, listener, api_key is not None)
        host, port = listener.getsockname()[:2]  # Ray's proxy binds it again.

    threads = shared.threads or max(usable_cores() // (1 if ray_address else max_replicas), 1)
    gpus = int((shared.device or "").startswith("cuda"))
    fleet = cluster.Fleet(replicas, max_replicas, target_load, threads, gpus, ray_address)
    load = functools.partial(_load, replace(shared, threads=threads), name, speech_model, engine)
    return cluster.run(load, policy, fleet, host, port)


def _load(
    shared: Shared, name: str | None, speech_model: str | None, engine: dict[str, Any]
) -> list["Served"]:
    from foredraft.server.models import Served

    hide_torch()  # A replica does not come through `main`.
    llm = shared.load(DEFAULT_MODEL, "text" if speech_model else "any", **engine)
    models = [Served(name or shared.model or DEFAULT_MODEL, llm, shared.request())]
    if speech_model:  # The options of drafting and sampling are the text model's.
        placed = Shared(runtime=shared.runtime, device=shared.device, threads=shared.threads)
        models.append(Served(speech_model, placed.load(speech_model, "speech", **engine)))
    return models


def _require_extra(extra: str) -> None:
    if not all(map(find_spec, {*_NEEDS["serve"], *_NEEDS[extra]})):
        raise InputError(f"This needs the {extra} extra. Run: pip install 'foredraft[{extra}]'")
