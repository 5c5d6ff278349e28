"""A URL that asks for proof of the server's identity gets that proof, or no connection."""

import shutil
import tempfile
from pathlib import Path

import pytest

from tests.postgres.conftest import Postgres
from tests.relays import make_certificate
from tests.stores import opened
from transom.errors import SetupError

STRICT = [
    "sslmode=require&channel_binding=require",
    "gssencmode=require",
    "sslmode=verify-full",
    "sslmode=verify-full&sslrootcert=system",
]


@pytest.fixture(scope="module")
def secured():
    with tempfile.TemporaryDirectory(prefix="transom-postgres-") as folder:
        server = Postgres(Path(folder))
        server.certificate = make_certificate(server.folder / "server.pem")
        server.certificate.chmod(0o600)
        if server.user:
            shutil.chown(server.certificate, server.user)
        server.start(f"-l -c ssl_cert_file={server.certificate} -c ssl_key_file={server.certificate}")
        server.url = server.new_database()
        yield server
        server.stop("immediate")


@pytest.fixture(autouse=True)
def no_roots_of_the_users(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("PGSSLROOTCERT", raising=False)


async def is_encrypted(url):
    async with opened(url, timeout=2) as tables:
        return await tables.database.fetch("SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()") == [(True,)]


@pytest.mark.parametrize("options", STRICT)
async def test_a_certificate_that_the_system_trusts_is_proof(secured, options, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(secured.certificate))
    assert await is_encrypted(f"{secured.url}?{options}")


@pytest.mark.parametrize("options", STRICT)
async def test_an_unknown_certificate_is_refused(secured, options):
    with pytest.raises(SetupError, match=r"certificate is not trusted.*sslrootcert="):
        await is_encrypted(f"{secured.url}?{options}")


async def test_the_url_may_name_the_authority_and_the_host_must_still_match(secured):
    url = f"{secured.url}?sslmode=require&channel_binding=require&sslrootcert={secured.certificate}"
    assert await is_encrypted(url)
    with pytest.raises(SetupError, match="Hostname mismatch"):
        await is_encrypted(url.replace("127.0.0.1", "localhost"))


async def test_a_url_that_asks_only_for_encryption_needs_no_proof(secured):
    assert await is_encrypted(f"{secured.url}?sslmode=require")


async def test_a_server_without_tls_is_refused(url):
    with pytest.raises(SetupError, match="rejected SSL upgrade"):
        await is_encrypted(f"{url}?channel_binding=require")
