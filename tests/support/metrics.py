"""Reads /metrics as Prometheus would."""

import httpx
from prometheus_client.parser import text_string_to_metric_families


def scrape(url, token=None):
    """By name, less `recordfeed_`, with a colon before the value of a label."""
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    text = httpx.get(f"{url}/metrics", headers=headers, trust_env=False).raise_for_status().text
    samples = [each for family in text_string_to_metric_families(text) for each in family.samples]
    assert all(sample.name.startswith("recordfeed_") for sample in samples)
    return {
        ":".join([sample.name.removeprefix("recordfeed_"), *sample.labels.values()]): sample.value
        for sample in samples
    }
