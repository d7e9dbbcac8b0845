"""Compares tokenbus with the SMG gateway on the same traffic: CPU per request, first-token latency and memory."""

import argparse
import asyncio
import json
import multiprocessing
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import aiohttp
import grpc
import uvloop

from bench.compare.chart import draw_chart
from bench.compare.engine import CONTEXT_LENGTH, run_engine
from bench.compare.gateway import COMMANDS, ROLES, launch_gateway
from bench.compare.workloads import WORKLOADS, WorkloadRun, run_workload
from tests.support.model import build_model
from tests.support.ports import find_free_port

CHART_PATH = Path(__file__).parents[2] / "docs" / "speed.svg"
ENGINE_STARTUP_TIMEOUT_S = 30


class MetricSummary(NamedTuple):
    tokenbus: float
    smg: float
    ratio: float


async def measure_gateway(
    gateway_name: str, workload: str, *, engine_port: int, model_directory: Path, seed: int, scale: float
) -> dict[str, float]:
    async with (
        launch_gateway(gateway_name, [engine_port], model_directory) as gateway,
        aiohttp.ClientSession(gateway.url, connector=aiohttp.TCPConnector(limit=0)) as http,
    ):
        await asyncio.sleep(1)  # Start-up work is not counted.
        workload_run = WorkloadRun(http, model=model_directory.name, seed=seed, scale=scale)
        cpu_seconds_before = gateway.get_cpu_seconds()
        start_time = time.perf_counter()
        await run_workload(workload, workload_run)
        elapsed_s = time.perf_counter() - start_time
        cpu_seconds = gateway.get_cpu_seconds()
        cpu_seconds.subtract(cpu_seconds_before)
        cpu_ms = {role: 1000 * seconds / workload_run.request_count for role, seconds in cpu_seconds.items()}
        return {
            "cpu_ms": round(sum(cpu_ms.values()), 2),
            "first_token_ms": round(1000 * statistics.median(workload_run.first_token_latencies_s), 1),
            "requests_per_s": round(workload_run.request_count / elapsed_s, 1),
            "memory_mb": round(gateway.get_memory_mb()),
            **{role: round(cpu_ms[role], 2) for role in ROLES if role in cpu_ms},
        }


def summarize_metric(runs: list[dict[str, dict[str, float]]], metric: str) -> MetricSummary:
    """Return the medians of `metric` over `runs`. SMG's value in a run is the better of its two configurations."""
    pairs = [(run["tokenbus"][metric], min(run["smg"][metric], run["smg-tuned"][metric])) for run in runs]
    return MetricSummary(
        tokenbus=statistics.median(tokenbus for tokenbus, _ in pairs),
        smg=statistics.median(smg for _, smg in pairs),
        ratio=statistics.median(tokenbus / smg for tokenbus, smg in pairs),
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("--workloads", nargs="+", default=list(WORKLOADS), choices=WORKLOADS)
    parser.add_argument("--runs", type=int, default=3, help="the number of runs, each with a different seed")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the size of every prompt")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        model = build_model(Path(directory) / "qwen3")
        config = {"model_type": "qwen3", "max_position_embeddings": CONTEXT_LENGTH, "eos_token_id": model.eos_id}
        (model.directory / "config.json").write_text(json.dumps(config))
        port = find_free_port()
        multiprocessing.get_context("spawn").Process(
            target=run_engine, args=(model.directory, port), daemon=True
        ).start()
        grpc.channel_ready_future(grpc.insecure_channel(f"127.0.0.1:{port}")).result(ENGINE_STARTUP_TIMEOUT_S)
        summaries = {}
        cpu_ms_by_role = {}
        for workload in arguments.workloads:
            runs = [{} for _ in range(arguments.runs)]
            for seed, run in enumerate(runs, 1):
                for gateway_name in COMMANDS:
                    run[gateway_name] = uvloop.run(
                        measure_gateway(
                            gateway_name,
                            workload,
                            engine_port=port,
                            model_directory=model.directory,
                            seed=seed,
                            scale=arguments.scale,
                        )
                    )
                    print(
                        json.dumps({"workload": workload, "seed": seed, "gateway": gateway_name, **run[gateway_name]}),
                        flush=True,
                    )
            summaries[workload] = [
                summarize_metric(runs, metric) for metric in ("cpu_ms", "first_token_ms", "memory_mb")
            ]
            cpu_ms_by_role[workload] = [
                f"{statistics.median(run['tokenbus'][role] for run in runs):.2f}" for role in ROLES
            ]
    print("\n| Workload | CPU, ms | SMG | Ratio | First token, ms | SMG | Ratio | Memory, MB | SMG |\n|" + "---|" * 9)
    row_format = "| `{}` | {:.2f} | {:.2f} | {:.2f} | {:.1f} | {:.1f} | {:.2f} | {:.0f} | {:.0f} |"
    for workload, (cpu_summary, latency_summary, memory_summary) in summaries.items():
        print(row_format.format(workload, *cpu_summary, *latency_summary, memory_summary.tokenbus, memory_summary.smg))
    print(f"\n| CPU per request, ms | {' | '.join(ROLES)} |\n|" + "---|" * (1 + len(ROLES)))
    for workload, cells in cpu_ms_by_role.items():
        print(f"| `{workload}` | {' | '.join(cells)} |")
    if summaries.keys() == WORKLOADS.keys() and arguments.scale == 1:
        draw_chart(
            {
                workload: (cpu_summary.ratio, latency_summary.ratio)
                for workload, (cpu_summary, latency_summary, _) in summaries.items()
            },
            CHART_PATH,
        )


if __name__ == "__main__":
    main()
