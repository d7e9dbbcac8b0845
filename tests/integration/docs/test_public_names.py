"""The public names equal the snapshot in `public_names.json`.

Add a new name to the snapshot. Removing or changing one breaks users, and needs an upgrade step in CHANGELOG.md.
"""

import json
import re
from pathlib import Path

import pytest

import tokenbus
from tests.support import public_names

SNAPSHOT = json.loads(Path(__file__).with_name("public_names.json").read_text())


@pytest.mark.parametrize("category", ["flags", "variables", "error_codes", "batch_error_codes", "metrics"])
def test_declared_names_match_the_snapshot(category):
    assert getattr(public_names, f"collect_{category}")() == SNAPSHOT[category]


def test_routes_match_the_snapshot(stack):
    assert public_names.collect_routes(stack.http.get("/openapi.json").json()) == SNAPSHOT["routes"]


def test_every_declared_error_code_is_used():
    """mypy checks the converse: that every code in use is declared."""
    paths = Path(tokenbus.__file__).parent.rglob("*.py", recurse_symlinks=True)
    source = "".join(path.read_text() for path in paths if path.name != "error_codes.py")
    declared_codes = {*public_names.collect_error_codes(), *public_names.collect_batch_error_codes()}
    assert declared_codes - set(re.findall(r'"(\w+)"', source)) == set()
