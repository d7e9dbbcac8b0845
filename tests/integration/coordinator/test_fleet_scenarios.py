"""The scenarios of bench/fleet.py, at a small size."""

from tests.support.fleet.scenarios import inject_faults, kill_cluster_leader, measure_routing, run_scenario


def test_streams_complete_or_fail_retryably_when_processes_are_killed_or_suspended(small_model, tmp_path):
    # With this seed a dispatch worker is suspended first, and then an engine is killed.
    measurements = run_scenario(inject_faults, tmp_path, small_model, stream_count=24, concurrency=24, seed=4)
    assert measurements["results"].keys() <= {"correct", "retryable"}
    assert measurements["recoveries"] and not measurements["leaked_requests"]


def test_cluster_retains_turns_and_jobs_when_leader_is_killed(small_model, tmp_path):
    measurements = run_scenario(kill_cluster_leader, tmp_path, small_model, chain_count=3, turn_count=6, job_count=3)
    assert (measurements["intact_turns"], measurements["jobs"]) == (18, {"completed": 3})


def test_routing_preserves_cache_affinity_with_three_dispatch_workers(model, tmp_path):
    measurements = run_scenario(measure_routing, tmp_path, model, agent_count=8, turn_count=4)
    # Each engine prefills the system prompt once, which alone gives a ratio of about 1.25 in this short run.
    assert measurements["prefill_ratio_to_ideal"] < 1.5
    assert sum(map(bool, measurements["requests_by_engine"])) > 1
