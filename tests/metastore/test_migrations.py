"""Opening the store runs curvecast's Alembic revisions, and never those of the user's project."""

import os
import sqlite3
import subprocess
import sys
from contextlib import closing

from alembic.script import ScriptDirectory

from curvecast.metastore.bootstrap import make_alembic_config

USER_PROJECT_FILES = {
    "alembic.ini": "[alembic]\nscript_location = migrations\n",
    "migrations/__init__.py": "",
    "migrations/env.py": """
from alembic import context
from sqlalchemy import create_engine

with create_engine("sqlite:///user.sqlite").begin() as connection:
    context.configure(connection=connection)
    context.run_migrations()
""",
    "migrations/versions/drop_customers.py": """
from alembic import op

revision, down_revision = "drop_customers", None

def upgrade():
    op.drop_table("customers")
""",
}
OPEN_STORE_SCRIPT = """
import os
import migrations

assert os.path.samefile(migrations.__path__[0], "migrations"), "the user's package is shadowed"

from curvecast.core.settings import Settings
from curvecast.metastore.bootstrap import open_store

open_store(Settings())
"""
LIST_TABLES = "SELECT name FROM sqlite_master WHERE type = 'table'"


def run_query(database_path, statement):
    with closing(sqlite3.connect(database_path)) as connection:
        return [row[0] for row in connection.execute(statement)]


def test_open_store_ignores_a_migrations_package_in_the_users_project(tmp_path):
    project, home = tmp_path / "project", tmp_path / "home"
    for name, source in USER_PROJECT_FILES.items():
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text(source)
    run_query(project / "user.sqlite", "CREATE TABLE customers (name TEXT)")
    environment = os.environ | {"PYTHONPATH": str(project), "CURVECAST_HOME": str(home)}

    def run_python(*arguments):
        subprocess.run([sys.executable, *arguments], cwd=project, env=environment, check=True)

    run_python("-c", OPEN_STORE_SCRIPT)

    assert run_query(project / "user.sqlite", LIST_TABLES) == ["customers"]
    head = ScriptDirectory.from_config(make_alembic_config(None)).get_current_head()
    assert run_query(home / "store.sqlite", "SELECT version_num FROM alembic_version") == [head]

    # The user's revision was pending, and does drop the table when it is applied.
    run_python("-m", "alembic", "upgrade", "head")
    assert run_query(project / "user.sqlite", LIST_TABLES) == ["alembic_version"]
