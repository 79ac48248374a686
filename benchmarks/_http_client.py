"""The load of `benchmarks.http_serving`, in a process of its own. It reads its task and writes its times as JSON."""

import asyncio
import json
import sys
import time
from collections.abc import Iterator
from typing import Any

import aiohttp


async def load(url: str, prompts: list[str], count: int, streams: int) -> dict[str, Any]:
    """Each stream sends its next prompt as soon as it has the last one's answer. Every token is one word."""
    figures: dict[str, Any] = {"tokens": 0, "first": [], "between": []}
    settings: dict[str, Any] = {"max_tokens": count, "temperature": 0, "ignore_eos": True}
    settings |= {"stream": True, "stream_options": {"include_usage": True}}

    async def ask(session: aiohttp.ClientSession, prompt: str) -> None:
        last, received = time.perf_counter(), 0
        async with session.post(url, json={"prompt": prompt, **settings}) as response:
            if not response.ok:
                raise RuntimeError(await response.text())
            async for line in response.content:
                if not line.startswith(b"data: {"):
                    continue
                chunk, now = json.loads(line.removeprefix(b"data: ")), time.perf_counter()
                if "error" in chunk:
                    raise RuntimeError(chunk["error"]["message"])
                if not chunk["choices"]:
                    figures["tokens"] += chunk["usage"]["total_tokens"]
                    continue
                new = len(chunk["choices"][0]["text"].split())
                if received:
                    figures["between"] += [(now - last) / new for _ in range(new)]
                else:
                    figures["first"].append(now - last)
                last, received = now, received + new
        if received != count:
            raise RuntimeError(f"an answer has {received} tokens, and not {count}")

    async def stream(session: aiohttp.ClientSession, remaining: Iterator[str]) -> None:
        for prompt in remaining:
            await ask(session, prompt)

    remaining, started = iter(prompts), time.perf_counter()
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await asyncio.gather(*(stream(session, remaining) for _ in range(streams)))
    return figures | {"seconds": time.perf_counter() - started}


if __name__ == "__main__":
    json.dump(asyncio.run(load(**json.load(sys.stdin))), sys.stdout)
