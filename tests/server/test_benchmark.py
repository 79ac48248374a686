"""The load of the HTTP benchmark."""

from benchmarks.http_serving import through_http, word_tokenizer
from tests.server.scripted import ScriptedEngine


def test_every_token_of_every_stream_is_counted():
    engine = ScriptedEngine(tokenizer := word_tokenizer(20))
    figures = through_http(engine, tokenizer, [[3, 14, 15]] * 10, count=2, streams=4)
    assert [prompt for prompt, _, _ in engine.submitted] == ["3 14 15"] * 10
    assert abs(figures["tokens_per_second"] - 50e6 / figures["us"]) < 1
    assert len(figures["latencies_ms"]) == 4
