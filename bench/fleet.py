"""Runs a load or fault scenario on a multi-process deployment with mock engines, and prints its measurements."""

import argparse
import json
import resource
import tempfile
from pathlib import Path

from tests.support.fleet import scenarios
from tests.support.model import build_model

MAX_OPEN_FILES = 10_000
SCENARIOS = {
    "faults": scenarios.inject_faults,
    "cluster": scenarios.kill_cluster_leader,
    "routing": scenarios.measure_routing,
    "soak": scenarios.run_soak_test,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.fleet", description=__doc__)
    parser.add_argument("scenario", choices=SCENARIOS)
    parser.add_argument("parameters", nargs="*", metavar="NAME=NUMBER", help="a scenario's parameter, such as seed=2")
    arguments = parser.parse_args()
    parameters = {name: int(value) for name, value in (pair.split("=") for pair in arguments.parameters)}
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (MAX_OPEN_FILES, hard_limit))
    with tempfile.TemporaryDirectory() as directory:
        model = build_model(Path(directory) / "model")
        print(json.dumps(scenarios.run_scenario(SCENARIOS[arguments.scenario], Path(directory), model, **parameters)))


if __name__ == "__main__":
    main()
