"""What `/metrics` reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = [float(f"{digits}e{power}") for power in range(-3, 3) for digits in (1, 2, 5)]


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, namespace="jax_ssm", registry=self.registry)

        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(name, meaning, namespace="jax_ssm", registry=self.registry)

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(
                name, meaning, namespace="jax_ssm", unit="seconds", registry=self.registry, buckets=_SECONDS
            )

        self.finished = counter("requests", "Requests that have ended, one for each choice.", "finish_reason")
        self.errors = counter("http_errors", "Responses with an error's status.", "status")
        self.prompt_tokens = counter("prompt_tokens", "Tokens in the prompts that have been read.")
        self.cached_tokens = counter("cached_tokens", "Those of them that came from the prefix cache.")
        self.new_tokens = counter("generated_tokens", "Tokens in answers.")
        self.preemptions = counter("preemptions", "Times that a request gave up its memory, to be recomputed later.")
        self.running = gauge("requests_running", "Requests that the engine works on.")
        self.waiting = gauge("requests_waiting", "Requests in the engine's queue.")
        self.cache_usage = gauge("cache_usage", "The share in use of the keys and values, or else of the states.")
        self.first_token = seconds("time_to_first_token", "From a request's arrival to its first token.")
        self.between_tokens = seconds("time_between_tokens", "From one token of a request to its next.")
        self.duration = seconds("request_duration", "From a request's arrival to its end.")
