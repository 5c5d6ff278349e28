import psutil
import pytest

from .tap import Tap


@pytest.fixture(scope="session", autouse=True)
def only_loopback():
    if [name for name, interface in psutil.net_if_stats().items() if interface.isup] != ["lo"]:
        pytest.fail("These clients run only where they can reach no other host: use `make test-clients`.")


@pytest.fixture
def tap(proxy):
    with Tap(proxy.port) as tap:
        yield tap
