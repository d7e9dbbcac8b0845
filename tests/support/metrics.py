"""Reads a server's Prometheus metrics."""

from prometheus_client.parser import text_string_to_metric_families

from tests.support.waiting import wait_until


def get_metric_samples(server, name, **labels):
    """Return the samples of the metric `name` whose labels include `labels`."""
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return [sample for sample in samples if sample.name == name and labels.items() <= sample.labels.items()]


def wait_for_engines(server, *urls):
    """Wait until the healthy engines are exactly `urls`."""

    def get_healthy_urls():
        return {sample.labels["engine"] for sample in get_metric_samples(server, "tokenbus_engine_requests")}

    wait_until(lambda: get_healthy_urls() == set(urls), f"the engines to be {urls}")
