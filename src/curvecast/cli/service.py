"""Commands that run and administer a deployment."""

import socket
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

import click

from curvecast.cli import options
from curvecast.cli.output import print_blocks
from curvecast.cli.store import open_default_store
from curvecast.core.errors import InvalidInput
from curvecast.reporting.blocks import Grid

if TYPE_CHECKING:
    from curvecast.metastore.artifacts import ArtifactStore

_SHUTDOWN_TIMEOUT_SECONDS = 5

commands = click.Group()


@commands.command("serve")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True)
def start_server(host: str, port: int) -> None:
    """Run the web page, the HTTP API and, unless CURVECAST_BROKER_URL is set, one worker."""
    click.echo("Starting.", err=True)
    import uvicorn

    from curvecast.api.access import get_token_path, is_loopback
    from curvecast.api.app import create_app
    from curvecast.core.logs import configure_logging
    from curvecast.core.settings import Settings

    settings = Settings()
    keyless = is_loopback(host) and not settings.require_keys
    location = "CURVECAST_ADMIN_TOKEN" if settings.admin_token else get_token_path(settings)
    hint = "No key is needed" if keyless else "Each user needs a key from `curvecast keys create`"
    with _open_listener(host, port) as listener:
        open_default_store()  # A failure inside the server would be only a line in its log.
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/"
        click.echo(f"Open {url}. {hint}. The admin token is in {location}.", err=True)
        configure_logging()
        config = uvicorn.Config(
            create_app(settings, keyless),
            log_config=None,
            access_log=False,
            timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
        )
        with suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([listener])


def _open_listener(host: str, port: int) -> socket.socket:
    """Listen on `host` and `port`. Connections wait in the backlog until the server has started."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise InvalidInput(
            f"Cannot listen: {error.strerror}. Choose another --host or --port."
        ) from None
    # Connections inherit this. asyncio sets it only on a socket that was created as IPPROTO_TCP.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener


@commands.command("worker")
def start_worker() -> None:
    """Run jobs from the queue. Start any number, on any hosts that share the data directory."""
    from curvecast.core.settings import Settings
    from curvecast.workers.worker import run_worker

    run_worker(Settings())


@commands.command("migrate")
def migrate_database() -> None:
    """Apply pending database migrations and load the shipped snapshot."""
    open_default_store()


@commands.command("doctor")
def run_checks() -> None:
    """Check the data directory, the database, the broker, the libraries, MPI and the hosts."""
    from curvecast.core.settings import Settings
    from curvecast.services.doctor import Check, iter_checks
    from curvecast.workers.queue import check_broker, make_celery

    settings, exit_code = Settings(), 0
    broker_fix = "Start it, or correct CURVECAST_BROKER_URL."
    broker_check = Check("broker", lambda: check_broker(make_celery(settings)), broker_fix)
    for check in (*iter_checks(settings), broker_check):
        try:
            check.run()
        except Exception as error:  # noqa: BLE001 (The other checks run after any failure.)
            click.echo(f"FAILED  {check.name}: {str(error).strip()}\n        {check.fix}")
            exit_code = 1
        else:
            click.echo(f"ok      {check.name}")
    raise SystemExit(exit_code)


@commands.command("backup")
@click.argument("directory", type=options.DIRECTORY)
def back_up_deployment(directory: Path) -> None:
    """Copy the database, datasets and models to a new directory. The service may be running."""
    from curvecast.metastore.backup import create_backup

    create_backup(_open_artifact_store(), directory)


@commands.command("restore")
@click.argument("directory", type=options.DIRECTORY)
def restore_deployment(directory: Path) -> None:
    """Restore a backup into a new deployment, on SQLite or PostgreSQL."""
    from curvecast.core.settings import Settings
    from curvecast.metastore.backup import restore_backup

    restore_backup(directory, _open_artifact_store(), Settings().snapshot)


def _open_artifact_store() -> ArtifactStore:
    from curvecast.core.settings import Settings
    from curvecast.metastore.artifacts import ArtifactStore

    return ArtifactStore(open_default_store(), Settings().directories)


@commands.group()
def keys() -> None:
    """Create, list and revoke API keys.

    \b
    curvecast keys create ada
    curvecast keys revoke 3f9a1c07
    """


@keys.command("create")
@click.argument("owner")
@click.option("--admin", is_flag=True, help="Also allow the admin routes.")
def create_api_key(owner: str, admin: bool) -> None:
    """Print a new key, which is never shown again. Keys of one OWNER share their resources."""
    from curvecast.metastore.api_keys import create_key

    with open_default_store().write() as session:
        key = create_key(session, owner, admin)
    click.echo(key)


@keys.command("list")
def list_api_keys() -> None:
    """Show each key's id, owner and state."""
    from curvecast.metastore.api_keys import list_keys

    rows = []
    with open_default_store().read() as session:
        for key in list_keys(session):
            created_at = f"{datetime.fromtimestamp(key.created_at, UTC):%F %R}"
            state = "revoked" if key.revoked_at else "admin" * key.admin
            rows.append((key.id, key.owner, created_at, state))
    print_blocks(Grid(("id", "owner", "created, UTC", ""), rows))


@keys.command("revoke")
@click.argument("key_id", metavar="ID")
def revoke_api_key(key_id: str) -> None:
    """Revoke a key immediately. Its owner's datasets, jobs and models are not deleted."""
    from curvecast.metastore.api_keys import revoke_key

    with open_default_store().write() as session:
        revoke_key(session, key_id)
