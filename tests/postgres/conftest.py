"""A real PostgreSQL server in a temporary folder, on loopback."""

import os
import secrets
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.harness import free_port


def binaries():
    on_path = shutil.which("initdb")
    installed = sorted(Path("/usr/lib/postgresql").glob("*/bin"), key=lambda path: float(path.parent.name))
    found = os.environ.get("PG_BIN") or (on_path and Path(on_path).resolve().parent) or (installed and installed[-1])
    if not found:
        pytest.exit("PostgreSQL's initdb was not found. Install the server, or set PG_BIN to its folder.", 2)
    return Path(found)


class Postgres:
    def __init__(self, folder):
        self.folder, self.port, self.password, self._bin = folder, free_port(), secrets.token_hex(8), binaries()
        # PostgreSQL refuses to run as root.
        self.user = "nobody" if os.geteuid() == 0 else None
        (folder / "password").write_text(self.password)
        if self.user:
            shutil.chown(folder, self.user)
            shutil.chown(folder / "password", self.user)
        self._run("initdb", "data", "-U", "transom", "--pwfile=password", "-A", "scram-sha-256", "-E", "UTF8", "-N")

    def start(self, options=""):
        options = f"-p {self.port} -h 127.0.0.1 -k '' {options}"
        self._run("pg_ctl", "start", "-D", "data", "-l", "log", "-o", options)

    def stop(self, mode="fast"):
        self._run("pg_ctl", "stop", "-D", "data", "-m", mode)

    @property
    def pid(self):
        return int((self.folder / "data/postmaster.pid").read_text().split()[0])

    def new_database(self):
        name, server = f"test_{secrets.token_hex(4)}", f"postgresql://transom:{self.password}@127.0.0.1:{self.port}"
        self._run("psql", "-X", f"{server}/postgres", "-c", f"CREATE DATABASE {name}")
        return f"{server}/{name}"

    def _run(self, program, *args):
        subprocess.run([self._bin / program, *args], cwd=self.folder, user=self.user, env={"LC_ALL": "C"}, check=True)


@pytest.fixture(scope="session")
def postgres():
    with tempfile.TemporaryDirectory(prefix="transom-postgres-") as folder:
        server = Postgres(Path(folder))
        server.start()
        yield server
        server.stop("immediate")


@pytest.fixture
def url(postgres):
    return postgres.new_database()
