"""The Prometheus metrics of one server."""

from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

_SECONDS_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        options: dict[str, Any] = {"namespace": "shardkit", "registry": self.registry}
        histogram_options: dict[str, Any] = options | {"buckets": _SECONDS_BUCKETS}
        self.requests = Counter(
            "requests", "Requests by HTTP status. 499 is a disconnect.", ["status"], **options
        )
        self.prompt_tokens = Counter("prompt_tokens", "Tokens of accepted prompts.", **options)
        self.generated_tokens = Counter("generated_tokens", "Generated tokens.", **options)
        self.rank_restarts = Counter("rank_restarts", "Restarts after a rank failed.", **options)
        self.queue_length = Gauge("queue_length", "Choices of open requests.", **options)
        self.sequences = Gauge("sequences", "Unfinished sequences on the ranks.", **options)
        self.cache_usage = Gauge(
            "cache_usage_ratio", "The fraction of the KV cache that sequences hold.", **options
        )
        self.first_token_seconds = Histogram(
            "first_token_seconds", "The time to a request's first token.", **histogram_options
        )
        self.request_seconds = Histogram(
            "request_seconds", "The time to a request's last token.", **histogram_options
        )
