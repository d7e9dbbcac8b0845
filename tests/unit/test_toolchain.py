"""The files that name Python, uv and package versions agree."""

import re
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tokenbus.cli import roles

REPOSITORY_ROOT = Path(__file__).parents[2]


def test_dockerfile_uses_same_python_and_uv_versions_as_checkout():
    dockerfile = (REPOSITORY_ROOT / "compose/Dockerfile").read_text()
    assert set(re.findall(r"python[: ](3\.\d+)", dockerfile)) == {
        (REPOSITORY_ROOT / ".python-version").read_text().strip()
    }
    assert re.findall(r"uv==(\S+)", dockerfile) == re.findall(
        r"(?m)^uv_version=(\S+)", (REPOSITORY_ROOT / "dev").read_text()
    )


def test_constraints_pin_every_dependency_within_its_specifier():
    constraints = (REPOSITORY_ROOT / "constraints.txt").read_text()
    assert "://" not in constraints
    pins = dict(re.findall(r"(?m)^([\w-]+)==(\S+)", constraints))
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]
    for group in (project["dependencies"], *project["optional-dependencies"].values()):
        for requirement in map(Requirement, group):
            if requirement.name != "tokenbus":
                assert pins[canonicalize_name(requirement.name)] in requirement.specifier


def test_up_reports_required_python_version_when_engine_module_is_missing(monkeypatch):
    monkeypatch.setattr(roles, "find_spec", lambda name: name != "onnxruntime")
    with pytest.raises(SystemExit, match=r"Python 3\.14 and its `engine` extra.*--backend"):
        roles.require_engine_extra()
