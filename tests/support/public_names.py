"""Collects the names that users' programs depend on, from the running product or from its declarations."""

import importlib
import pkgutil
import re
from typing import get_args

from prometheus_client import REGISTRY
from prometheus_client.metrics import MetricWrapperBase

import tokenbus
from tests.support.process import run_tokenbus
from tokenbus.cli.options import SETTING_NAMES, get_variable_name
from tokenbus.schemas.error_codes import BatchErrorCode, ErrorCode


def collect_flags():
    """Return the flags in each command's `--help`, by command."""
    commands = re.findall(r"^    (\w+)  ", run_tokenbus("--help").stdout, re.MULTILINE)
    return {
        command: sorted(re.findall(r"(?<=\[)-[\w-]+", run_tokenbus(command, "--help").stdout.partition("\n\n")[0]))
        for command in commands
    }


def collect_routes(openapi_document):
    """Return each route as "METHOD /path?parameter&parameter"."""
    routes = []
    for path, operations in openapi_document["paths"].items():
        for method, operation in operations.items():
            query = sorted(entry["name"] for entry in operation.get("parameters", ()) if entry["in"] == "query")
            routes.append(f"{method.upper()} {path}?{'&'.join(query)}".rstrip("?"))
    return sorted(routes)


def collect_variables():
    return sorted(map(get_variable_name, SETTING_NAMES))


def collect_metrics():
    """Return the type and label names of each metric, by name, after importing every module that may declare one."""
    for module in pkgutil.walk_packages(tokenbus.__path__, "tokenbus."):
        if not module.name.startswith(("tokenbus.engine", "tokenbus.__main__")):
            importlib.import_module(module.name)
    # prometheus_client has no public way to list the labels of a metric that has no samples yet.
    return {
        collector._name: {"type": collector._type, "labels": list(collector._labelnames)}
        for collector in REGISTRY._collector_to_names
        if isinstance(collector, MetricWrapperBase)
    }


def collect_error_codes():
    return sorted(get_args(ErrorCode.__value__))


def collect_batch_error_codes():
    return sorted(get_args(BatchErrorCode.__value__))
