"""Multi-process deployments under load, for `bench/fleet.py` and for tests that run it at a small size."""
