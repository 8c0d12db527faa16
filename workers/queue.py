"""The Celery queue. Jobs are in SQL and a message only wakes a worker, so a lost one is safe."""

import logging

from celery import Celery
from kombu.exceptions import OperationalError
from kombu.transport.sqlalchemy import Transport as SqlTransport
from redis import RedisError
from sqlalchemy.exc import SQLAlchemyError

from curvecast.core.settings import Settings

WAKE_TASK_NAME = "curvecast.wake"
_CONNECT_TIMEOUT_SECONDS, _SOCKET_TIMEOUT_SECONDS = 2, 10

# kombu wraps only some errors of its transports in its `OperationalError`.
BROKER_ERRORS = (OperationalError, RedisError, SQLAlchemyError, OSError)

logger = logging.getLogger(__name__)

# Transport options go to create_engine, which rejects this one, so it is set on the class.
SqlTransport.polling_interval = 0.1


def make_celery(settings: Settings) -> Celery:
    """Return a Celery app for `settings.broker_url`, or for a SQLite queue if that is unset."""
    app = Celery("curvecast", set_as_current=False)
    if settings.broker_url:
        url = settings.broker_url.get_secret_value()
        app.conf.broker_transport_options = {
            "socket_connect_timeout": _CONNECT_TIMEOUT_SECONDS,
            "socket_timeout": _SOCKET_TIMEOUT_SECONDS,
            "socket_keepalive": True,
        }
    else:
        url = f"sqla+sqlite:///{settings.get_home_directory() / 'queue.sqlite'}"
    app.conf.update(
        broker_url=url,
        broker_connection_max_retries=None,
        broker_connection_retry_on_startup=True,
        task_default_queue="curvecast",
        task_ignore_result=True,
        worker_enable_remote_control=False,
        worker_prefetch_multiplier=1,
    )
    return app


def wake_worker(app: Celery) -> None:
    """Ask a worker to poll SQL for jobs. Broker errors are logged, not raised."""
    try:
        with app.connection_for_write() as connection:
            connection.ensure_connection(max_retries=0)
            app.send_task(WAKE_TASK_NAME, connection=connection, retry=False)
    except BROKER_ERRORS as error:
        logger.warning("The broker is unreachable: %s. A sweep will retry.", type(error).__name__)


def check_broker(app: Celery) -> None:
    """Raise one of `BROKER_ERRORS` if the broker of `app` is unreachable."""
    with app.connection_for_write() as connection:
        connection.ensure_connection(max_retries=0)
