"""The documentation's examples run, and its links resolve."""

import os
import re
import subprocess
import sys
from pathlib import Path

import click
import pytest

from curvecast.cli.main import curvecast
from curvecast.core.limits import Quotas
from curvecast.core.settings import Settings
from tests.processes import run_server

pytestmark = pytest.mark.alone

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *(ROOT / "docs").rglob("*.md")]


def extract_examples(page, language):
    text = (ROOT / page).read_text()
    return "\n".join(re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE))


def test_tutorial_http_and_python_examples_run(tmp_path):
    with run_server({"CURVECAST_HOME": str(tmp_path / "home")}) as client:
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        environment = os.environ | {"PATH": path, "no_proxy": "*"}
        for program, script in (
            (
                ["bash", "-euo", "pipefail"],
                extract_examples("docs/tutorial.md", "sh") + extract_examples("docs/http.md", "sh"),
            ),
            ([sys.executable], extract_examples("docs/python.md", "python")),
        ):
            script = script.replace("localhost:8000", f"localhost:{client.base_url.port}")
            subprocess.run([*program, "-c", script], cwd=tmp_path, env=environment, check=True)
    assert (tmp_path / "predictions.csv").read_text().startswith("customer")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_resolve_to_existing_pages_and_headings(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], anchor


def test_every_command_and_setting_is_documented():
    commands, settings = (
        (ROOT / "docs" / f"{name}.md").read_text() for name in ("commands", "settings")
    )
    command_names = curvecast.list_commands(click.Context(curvecast))
    assert "predict" in command_names
    assert [name for name in command_names if f"`{name}" not in commands] == []
    names = [*Settings.model_fields, *(f"quotas__{name}" for name in Quotas.model_fields)]
    assert [name for name in names if f"CURVECAST_{name.upper()}" not in settings] == []
