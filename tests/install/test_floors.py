"""Run by `make test-floors`, in the environment that it builds."""

import tomllib
from importlib.metadata import version

from packaging.requirements import Requirement
from packaging.version import Version

from tests.cli import ROOT, transom


def test_each_dependency_is_installed_at_its_floor():
    """A resolver silently passes over a floor that conflicts with another, which would leave it untested."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    floors = {
        requirement.name: next(Version(bound.version) for bound in requirement.specifier if bound.operator == ">=")
        for requirement in map(Requirement, project["dependencies"])
        if requirement.marker is None or requirement.marker.evaluate()
    }
    assert {name: Version(version(name)) for name in floors} == floors


def test_a_translated_route_refuses_to_start(tmp_path):
    (tmp_path / "config").write_text('[upstream]\nurl = "http://127.0.0.1:9"\n[models.other]\nlitellm = true')
    done = transom("serve", "--config", tmp_path / "config", "--store", tmp_path / "store", "--port", 0, status=2)
    assert "pip install 'litellm>=1.115'" in done.stderr
