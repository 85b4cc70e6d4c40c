import os
import uuid
from contextlib import closing

import pytest

from hgru_gym.recommender.database import Database


@pytest.fixture(params=["sqlite", "postgres"])
def store(request, tmp_path):
    """The path or URL of an event store that does not exist yet."""
    if request.param == "sqlite":
        return str(tmp_path / "events.sqlite")
    if not (url := os.environ.get("HGRU_GYM_TEST_POSTGRES")):
        pytest.skip("`make test-postgres` starts the database")
    name = f"test_{uuid.uuid4().hex}"
    with closing(Database(url)) as database:
        database.query(f"CREATE DATABASE {name}")
    return f"{url.rpartition('/')[0]}/{name}"
