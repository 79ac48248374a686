"""Times the server on random bfloat16 weights, in wall time: `python -m benchmarks.http_serving`.

Another process keeps a number of streams going. It sends text, and gets text. The work is otherwise that of
`benchmarks.serving many`, which also runs here first, on the same engine, and is recorded too.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

from benchmarks.serving import (
    MANY_COUNTS,
    MANY_MODEL,
    add_options,
    latencies,
    parse,
    random_model,
    random_prompts,
    rate,
    ready_engine,
    record_many,
    serve,
)
from jax_ssm.serving import Engine, Sampling

if TYPE_CHECKING:
    from jax_ssm.serving._server import Server


def word_tokenizer(vocabulary: int) -> Any:
    """Each token is its id in digits."""
    import tokenizers
    import transformers

    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(vocabulary)}, unk_token="0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


def through_http(
    engine: Engine, tokenizer: Any, prompts: Sequence[list[int]], count: int, streams: int
) -> dict[str, Any]:
    from jax_ssm.serving._server import Server, bind  # `python -m benchmarks` imports this file without the extra

    server = Server(engine, tokenizer, name="random", defaults=Sampling(), max_queue=streams)
    with bind("127.0.0.1", 0) as listener, ThreadPoolExecutor(1) as pool:
        task = {
            "url": f"http://127.0.0.1:{listener.getsockname()[1]}/v1/completions",
            "prompts": [" ".join(map(str, prompt)) for prompt in prompts],
            "count": count,
            "streams": streams,
        }
        load, started = pool.submit(_load, server, task), time.thread_time()
        try:
            server.run([listener])
        finally:
            server.should_exit = True
        busy, times = time.thread_time() - started, load.result()
    print(f"the event loop took {busy:.1f} s of CPU time in {times['seconds']:.1f} s")
    return rate(times["seconds"], times["tokens"]) | {"latencies_ms": latencies(times["first"], times["between"])}


def _load(server: "Server", task: dict[str, Any]) -> dict[str, Any]:
    while not (server.started or server.should_exit):
        time.sleep(0.01)
    command = [sys.executable, "-P", str(Path(__file__).with_name("_http_client.py"))]
    try:
        return json.loads(subprocess.check_output(command, input=json.dumps(task), text=True))
    finally:
        server.should_exit = True


def main(argv: Sequence[str] | None = None) -> None:
    from jax_ssm.serving._server import favor_the_engine

    parser = argparse.ArgumentParser(prog="python -m benchmarks.http_serving", description=__doc__)
    add_options(parser, MANY_MODEL, MANY_COUNTS | {"streams": 256}, engine=True)
    parser.add_argument("--only-http", action="store_true", help="leave out the run without HTTP")
    arguments = parse(parser, argv)

    model, lengths = random_model(arguments.model), [arguments.input] * arguments.requests
    tokenizer = word_tokenizer(model.vocabulary)
    engine = ready_engine(model, arguments, tokenizer)
    favor_the_engine()

    alone = None if arguments.only_http else serve(engine, random_prompts(model.vocabulary, lengths), arguments.output)
    prompts = random_prompts(model.vocabulary, lengths)
    figures = through_http(engine, tokenizer, prompts, arguments.output, arguments.streams)
    if alone:
        record_many(arguments, "engine", alone)
        figures["share_of_engine"] = round(alone["us"] / figures["us"], 3)
    record_many(arguments, "http", figures)


if __name__ == "__main__":
    main()
