"""`strop serve`."""

import json
import logging
import os
import signal
import threading
from pathlib import Path
from typing import Any

import click

from strop.cli import options

PORT = click.IntRange(0, 65535)
EXISTING = click.Path(path_type=Path, exists=True, dir_okay=False)


def _limits(_context: click.Context, _option: click.Parameter, values: tuple[str, ...]) -> dict[str, int]:
    pairs = [value.partition("=") for value in values]
    if wrong := ["".join(pair) for pair in pairs if not pair[2].strip().isdecimal()]:
        raise click.BadParameter(f"{wrong[0]!r} is not of the form queue=512.")
    return {name.strip().replace("-", "_"): int(number) for name, _, number in pairs}


@click.command(short_help="Serve models over HTTP and gRPC.")
@click.argument("models", metavar="MODEL_OR_FOLDER...", type=options.FILE, nargs=-1)
@click.option("--host", default="127.0.0.1", show_default=True, help="Any other address needs a token or --no-token.")
@click.option("--http-port", type=PORT, default=8000, show_default=True, help="0 picks a free port.")
@click.option("--grpc-port", type=PORT, default=8001, show_default=True, help="Also GraphServer's port.")
@click.option("--token-file", type=EXISTING, help="Clients must send the token in it.  [default: $STROP_TOKEN]")
@click.option("--no-token", is_flag=True, help="Serve another address than loopback to anyone who can reach it.")
@click.option(
    "--tls", type=EXISTING, nargs=2, metavar="CERTIFICATE KEY", help="Encrypt both ports. Both are PEM files."
)
@click.option("--allow-changes", is_flag=True, help="Let clients load, replace and unload models.")
@click.option("--allow-host", "allow_hosts", metavar="NAME", multiple=True, help="A name that clients may call it by.")
@click.option("--versions", type=options.COUNT, default=1, show_default=True, help="Versions to keep of each model.")
@click.option(
    "--limit",
    "limits",
    metavar="NAME=N",
    multiple=True,
    callback=_limits,
    help="body_bytes, connections, queue, compilations, run_seconds, idle_seconds, sequences or models.",
)
@options.loading
@options.as_json
def serve(
    models: tuple[Path, ...], token_file: Path | None, limits: dict[str, int], as_json: bool, **settings: Any
) -> None:
    """Serve models over HTTP and gRPC, and pick up their files when they change."""
    from strop.serving import Limits, Server

    if not models and not settings["allow_changes"]:
        raise click.UsageError("Name a model or a folder, or pass --allow-changes so that clients can send one.")
    if unknown := limits.keys() - vars(Limits()).keys():
        raise click.UsageError(f"There is no limit {min(unknown)!r}. There are {', '.join(vars(Limits()))}.")
    token = _read_token(token_file) if token_file else os.environ.get("STROP_TOKEN") or None
    server = Server(*models, token=token, limits=Limits(**limits), **settings)
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("strop.serving").setLevel(logging.INFO)
    stopping = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stopping.set())
    with server:
        ids = {name: server.registry.graph_id(name) for name in server.registry.names()}
        lines = [f"Serving on {server.http_url} and {server.grpc_url}"]
        lines += [f"  {name} (graph id {number})" for name, number in ids.items()]
        report = {"http": server.http_url, "grpc": server.grpc_url, "models": ids}
        click.echo(json.dumps(report) if as_json else "\n".join(lines))
        stopping.wait()
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second Ctrl-C does not wait for the requests under way


def _read_token(path: Path) -> str:
    """Windows saves text with a byte order mark, and PowerShell as UTF-16."""
    raw = path.read_bytes()
    return raw.decode(json.detect_encoding(raw), errors="replace").strip()
