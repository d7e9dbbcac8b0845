"""The reference tables in the docs equal the code, and the links and file names in the docs resolve."""

import re
from pathlib import Path

import pytest

from tests.support import public_names
from tests.support.process import run_tokenbus
from tokenbus.cli.options import SETTING_NAMES

REPOSITORY_ROOT = Path(__file__).parents[3]
DOCS_DIRECTORY = REPOSITORY_ROOT / "docs"
PAGE_PATHS = [REPOSITORY_ROOT / "README.md", REPOSITORY_ROOT / "CHANGELOG.md", *sorted(DOCS_DIRECTORY.rglob("*.md"))]


def read_prose(page_path):
    """Return the Markdown of `page_path` without its fenced code blocks."""
    return re.sub(r"^ *```.*?^ *```", "", page_path.read_text(), flags=re.MULTILINE | re.DOTALL)


def read_table_rows(page_name, heading):
    """Return the cells of each row that starts with a code span, in the second-level section `heading`."""
    section = read_prose(DOCS_DIRECTORY / page_name).partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    lines = [line for line in section.splitlines() if line.startswith("| `")]
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]


def find_code_spans(text):
    return re.findall(r"`([^`]+)`", text)


def read_first_column(page_name, heading):
    return [span for row in read_table_rows(page_name, heading) for span in find_code_spans(row[0])]


def read_anchors(page_path):
    """Return the anchor that GitHub generates for each heading of `page_path`."""
    headings = re.findall(r"^#+ (.+)$", read_prose(page_path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_link_valid(page_path, link):
    relative_path, _, anchor = link.partition("#")
    target_path = page_path.parent / relative_path if relative_path else page_path
    return target_path.exists() and (not anchor or anchor in read_anchors(target_path))


def test_options_table_matches_settings():
    documented_flags = [usage.split()[0] for usage in read_first_column("configuration.md", "Options")]
    assert sorted(documented_flags) == sorted("--" + name.replace("_", "-") for name in SETTING_NAMES)


def test_commands_table_matches_help():
    documented_commands = [usage.split()[1] for usage in read_first_column("configuration.md", "Commands")]
    assert documented_commands == re.findall(r"^    (\w+)  ", run_tokenbus("--help").stdout, re.MULTILINE)


def test_error_codes_table_matches_declared_codes():
    assert sorted(read_first_column("errors.md", "Error codes")) == public_names.collect_error_codes()


def test_batch_error_codes_table_matches_declared_codes():
    assert sorted(read_first_column("errors.md", "Batch error codes")) == public_names.collect_batch_error_codes()


def test_metrics_table_matches_declared_names_types_and_labels():
    documented_metrics = {
        name.strip("`"): {"type": metric_type, "labels": find_code_spans(labels)}
        for name, metric_type, labels, _ in read_table_rows("monitoring.md", "Metrics")
    }
    # Prometheus exposes a counter with the suffix `_total`.
    expected_metrics = {
        f"{name}_total" if metric["type"] == "counter" else name: metric
        for name, metric in public_names.collect_metrics().items()
    }
    assert documented_metrics == expected_metrics


@pytest.mark.parametrize("page_path", PAGE_PATHS, ids=lambda path: str(path.relative_to(REPOSITORY_ROOT)))
def test_relative_links_and_anchors_resolve(page_path):
    relative_links = re.findall(r"\]\((?!\w+:)([^)\s]+)\)", read_prose(page_path))
    assert [link for link in relative_links if not is_link_valid(page_path, link)] == []


@pytest.mark.parametrize("page_name", ["architecture.md", "development.md"])
def test_named_files_and_directories_exist(page_name):
    code_spans = find_code_spans(read_prose(DOCS_DIRECTORY / page_name))
    # A leading dot excludes generated directories, such as `.uv/`.
    paths = [span for span in code_spans if re.fullmatch(r"\w[\w./-]*(/|\.(py|json|toml|txt|md))", span)]
    assert paths
    assert [path for path in paths if not (REPOSITORY_ROOT / path).exists()] == []
