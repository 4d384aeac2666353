"""GET /metrics. Values are read from the engine when asked for, so streams pay nothing."""

from collections.abc import Iterator

from fastapi import APIRouter, Request
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.responses import PlainTextResponse, Response

from recordfeed_engine.engine import Engine
from recordfeed_server.requests import engine_of
from recordfeed_server.responses import STATUSES

router = APIRouter(tags=["operations"])

_process = ProcessCollector(namespace="recordfeed", registry=None)


class _EngineCollector(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        engine = self._engine
        totals, budget = engine.resources.totals, engine.resources.budget
        feeds = [feed for group in engine.feeds.values() for feed in group]
        buffers = sum(feed.memory.reserved for feed in feeds)
        for name, meaning, value in (
            ("records", "Records delivered in batches.", totals.records),
            ("batches", "Batches delivered.", totals.batches),
            ("skipped_records", "Damaged or unparsable records skipped.", totals.skipped),
            ("read_bytes", "Bytes read from storage.", totals.bytes_read),
            ("sent_bytes", "Bytes of batches sent to clients.", totals.bytes_sent),
        ):
            yield CounterMetricFamily(f"recordfeed_{name}", meaning, value)
        for name, meaning, value in (
            ("open_streams", "Streams open now.", len(engine.streams)),
            ("shuffle_buffers", "Shuffle buffers; ranks in step share one.", len(feeds)),
            ("shuffle_buffer_bytes", "Memory in shuffle buffers and read-ahead.", buffers),
            ("memory_reserved_bytes", "Memory that streams have reserved.", budget.reserved),
            ("memory_limit_bytes", "Memory that streams may reserve.", budget.limit),
        ):
            yield GaugeMetricFamily(f"recordfeed_{name}", meaning, value)

        if cache := engine.catalog.cache:
            for name, meaning, value in (
                ("hits", "Files that a reader found in the data cache.", cache.hits),
                ("misses", "Files that it could have held, and did not.", cache.misses),
                (
                    "filled_bytes",
                    "Bytes of the copies that this server has made.",
                    cache.filled_bytes,
                ),
            ):
                yield CounterMetricFamily(f"recordfeed_data_cache_{name}", meaning, value)
            meaning = "The size of its copies, finished or not."
            yield GaugeMetricFamily("recordfeed_data_cache_bytes", meaning, cache.size)

        errors = CounterMetricFamily("recordfeed_errors", "Errors sent.", labels=["code"])
        for code in STATUSES:
            errors.add_metric([code], totals.errors[code])
        yield errors

        waits = CounterMetricFamily(
            "recordfeed_wait_seconds", "Streams' time, by what they waited for.", labels=["on"]
        )
        for cause, seconds in totals.waited.items():
            waits.add_metric([cause], seconds)
        yield waits
        yield from _process.collect()


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(request: Request) -> Response:
    """Counters and gauges in Prometheus's text format."""
    text = generate_latest(_EngineCollector(engine_of(request)))
    return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)
