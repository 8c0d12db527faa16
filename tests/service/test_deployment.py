"""docker-compose.yml: it validates, and its services work when run as plain processes."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

from curvecast.core.machine import count_usable_cores
from tests.processes import CURVECAST, Postgres, Redis, get_free_port, run_process, run_server
from tests.service.helpers import run_end_to_end_workflow

COMPOSE_FILE = Path(__file__).parents[2] / "docker-compose.yml"
SECRETS = {"POSTGRES_PASSWORD": "password", "CURVECAST_ADMIN_TOKEN": "token"}


@pytest.mark.skipif(not shutil.which("docker-compose"), reason="needs docker-compose")
@pytest.mark.parametrize("missing_secret", [None, *SECRETS])
def test_compose_file_is_valid_only_with_every_secret(missing_secret):
    secrets = SECRETS | ({missing_secret: ""} if missing_secret else {})
    command = ["docker-compose", "--file", COMPOSE_FILE, "--profile", "mpi", "config", "--quiet"]
    result = subprocess.run(command, env=os.environ | secrets, capture_output=True, text=True)
    assert (result.returncode == 0) == (missing_secret is None), result.stderr


@pytest.mark.skipif(count_usable_cores() < 2, reason="a job on two ranks needs two cores")
def test_compose_services_run_the_full_workflow(tmp_path):
    with ExitStack() as stack:
        port = get_free_port()
        text = re.sub(r"\$\{(\w+)[^}]*\}", lambda m: SECRETS[m[1]], COMPOSE_FILE.read_text())
        for compose_value, local_value in {
            "postgres:5432/curvecast": f"127.0.0.1:{stack.enter_context(Postgres()).port}/postgres",
            "redis:6379": f"127.0.0.1:{stack.enter_context(Redis()).port}",
            "0.0.0.0": "127.0.0.1",
            "8000": str(port),
        }.items():
            text = text.replace(compose_value, local_value)
        services = yaml.safe_load(text)["services"]

        def get_service_options(name):
            # As in containers, the data directory is all that they share.
            directories = {
                "CURVECAST_HOME": tmp_path / name,
                "CURVECAST_DATA_DIR": tmp_path / "data",
            }
            environment = services[name]["environment"] | {
                k: str(v) for k, v in directories.items()
            }
            return {"command": [CURVECAST, *services[name]["command"]], "environment": environment}

        with run_process(**get_service_options("migrate")) as migration:
            assert migration.wait() == 0
        worker = stack.enter_context(run_process(**get_service_options("worker")))
        client = stack.enter_context(run_server(**get_service_options("api"), port=port))
        _, _, *health_check = services["api"]["healthcheck"]["test"]
        subprocess.run([sys.executable, *health_check], check=True)
        run_end_to_end_workflow(client, {"Authorization": "Bearer token"})
        assert not list(tmp_path.rglob("*.sqlite"))
        worker.terminate()
        assert worker.wait(30) == 0
