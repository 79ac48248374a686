"""The loop, the scheduler and the prefix cache, on a device that is simulated in Python and checks every read."""

import contextlib
import itertools
import random
import types
import zlib
from array import array

import numpy as np
import pytest

from jax_ssm._ops.sample.settings import NOT_FINITE
from jax_ssm.serving import Sampling
from jax_ssm.serving._inputs import ON_DEVICE, unpack
from jax_ssm.serving._loop import Loop
from jax_ssm.serving._output import Answer
from jax_ssm.serving._request import Request
from jax_ssm.serving._sampling import device_settings
from jax_ssm.serving._sizes import PAGE, Shape, Sizes

VOCABULARY, END, POISON = 50, 0, 50
KINDS = ["hybrid", "recurrent", "attention"]


def successor(text):
    return NOT_FINITE if POISON in text else zlib.crc32(bytes(text)) % VOCABULARY


def alone(prompt, count, ends=()):
    answer = []
    while len(answer) < count and not set(answer[-1:]) & set(ends):
        answer.append(successor(prompt + answer))
    return answer


class Device:
    """A slot holds the tokens that were read into it, and a page's cell the whole text up to its token."""

    def __init__(self, sizes):
        self.sizes, self.weights = sizes, types.SimpleNamespace(under_mesh=contextlib.nullcontext)
        self.slots, self.cells, self.table, self.newest = {-1: []}, {}, {}, {}
        self.tokens_read = 0

    def set_pages(self, seat, pages):
        self.table |= {(seat, i): page for i, page in enumerate(pages)}

    def run(self, shape, packed):
        inputs = unpack(shape, packed)
        self.table |= {(seat, i): page for seat, i, page in inputs.new_pages.tolist()}
        report, given = np.zeros((shape.steps, shape.rows, 42), np.int32), iter(inputs.tokens.tolist())
        rows = [row for row in zip(range(shape.rows), *(x.tolist() for x in inputs[:7]), strict=True) if row[3]]
        for (*_, write, _), (*_, other_read, other_write, _) in itertools.permutations(rows, 2):
            assert not self.sizes.slots or write not in (other_read, other_write)
        for i, seat, past, length, samples, read, write, keep in rows:
            is_prompt = i >= shape.decoding
            new = list(itertools.islice(given, length if is_prompt else 1))
            for step in range(1 if is_prompt else length):
                new = [self.newest[seat]] if step or new == [ON_DEVICE] else new
                slots = (read if step <= keep else write), (read if step < keep else write)
                report[step, i, 0] = token = successor(self.extend(seat, past + step, new, *slots))
                if samples:
                    self.newest[seat] = token
        return report, None

    def extend(self, seat, past, new, read, write):
        def cell(position):
            return self.table[seat, position // PAGE], position % PAGE

        text = self.slots[read] if self.sizes.slots else self.cells[cell(past - 1)] if past else []
        assert len(text) == past
        assert not self.sizes.pages or all(self.cells[cell(i)] == text[: i + 1] for i in range(past))
        if POISON in new or NOT_FINITE in new:  # a NaN may spoil the tokens before it in its chunk too
            new = [POISON] * len(new)
        text = text + new
        if self.sizes.slots:
            self.slots[write] = text
        if self.sizes.pages:
            self.cells |= {cell(i): text[: i + 1] for i in range(past, len(text))}
        self.tokens_read += len(new)
        return text


class Harness:
    def __init__(self, kind, *, seats=4, slots=12, pages=200, steps=3, prefix_cache=True, mixes=True):
        beside = seats if mixes else 0
        shapes = Shape(1, 0, 1, 8), Shape(seats, 0, seats, steps), Shape(beside, 3, 24), Shape(beside, 3, 64)
        sizes = Sizes(seats, 2000, slots * (kind != "attention"), pages * (kind != "recurrent"), shapes, prefix_cache)
        self.loop, self.ids = Loop(Device(sizes), VOCABULARY), itertools.count()
        self.tokens, self.last = {}, {}

    def submit(self, prompt, count, ends=()):
        id, sampling = next(self.ids), Sampling()
        request = Request(id, array("i", prompt), len(prompt), len(prompt) + count, device_settings(sampling))
        self.loop.add(Answer(request, sampling, ends, None))
        self.tokens[id] = []
        return id

    def step(self):
        self.loop.advance()
        for output in self.loop.take_outputs():
            self.tokens[output.id] += output.tokens
            self.last[output.id] = output

    def finish(self):
        for _ in range(5000):
            if self.loop.answers:
                self.step()
        memory = self.loop.scheduler.memory
        assert not self.loop.answers
        assert all(pool.available == pool.size for pool in (memory.seats, memory.slots, memory.pages))

    def cached(self, *prompts, count=2):
        """Runs the prompts together, and gives their cached tokens."""
        ids = [self.submit(prompt, count) for prompt in prompts]
        self.finish()
        assert [self.tokens[id] for id in ids] == [alone(prompt, count) for prompt in prompts]
        return [self.last[id].cached_tokens for id in ids]


def text(length, seed):
    return random.Random(seed).choices(range(1, VOCABULARY), k=length)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("kind", KINDS)
def test_a_random_mix_gives_each_request_what_it_gets_alone(kind, seed):
    rng = random.Random(seed)
    harness = Harness(kind, slots=rng.choice([6, 12]), pages=14, steps=rng.choice([1, 3, 8]), mixes=seed > 0)
    texts, wanted = [text(70, i) for i in range(2)], {}
    for _ in range(60):
        prompt = rng.choice(texts)[: rng.choice([0, 16, 35, 48, 70])] + text(
            rng.choice([0, 1, 1, 16, 20]), rng.random()
        )
        prompt, count, ends = prompt or [1], rng.choice([0, 1, 17, 90, 120, 120]), rng.choice([(), (), (END,)])
        if rng.random() < 0.1:
            wanted[harness.submit([*prompt, POISON], 5)] = []
        else:
            wanted[id := harness.submit(prompt, count, ends)] = alone(prompt, count, ends)
            texts.append(prompt + wanted[id])
        if rng.random() < 0.2 and harness.loop.answers:
            harness.loop.end(rng.choice(list(harness.loop.answers.values())), "cancelled")
        for _ in range(rng.choice([0, 0, 1, 12])):
            harness.step()
    harness.finish()

    for id, want in wanted.items():
        got = harness.tokens[id]
        assert got == (want[: len(got)] if harness.last[id].finish_reason == "cancelled" else want)
    assert {output.finish_reason for output in harness.last.values()} >= {"length", "cancelled"}
    assert any(output.cached_tokens for output in harness.last.values())
    assert kind == "recurrent" or harness.loop.scheduler.preemptions


@pytest.mark.parametrize("kind", KINDS)
def test_a_shared_prefix_hits_by_its_third_request(kind):
    harness = Harness(kind, seats=1, slots=3)
    found = [harness.cached(text(40, 0) + text(20, i), count=40)[0] for i in range(1, 6)]
    assert found[2:] == [32] * 3


@pytest.mark.parametrize("kind", KINDS)
def test_prompts_that_arrive_together_compute_their_prefix_once(kind):
    harness = Harness(kind)
    assert harness.cached(*(text(1000, 0) + text(30, i) for i in range(1, 65))) == [0] + [992] * 63
    assert harness.loop.runner.tokens_read == 992 + 64 * (38 + 1)


@pytest.mark.parametrize("kind", KINDS)
def test_groups_share_their_prompt_and_all_share_a_system_prompt(kind):
    prompts = [text(35, 0) + text(40, group) for group in (1, 2, 3) for _ in range(3)]
    assert Harness(kind).cached(*prompts) == [0, 64, 64, 32, 64, 64, 32, 64, 64]


@pytest.mark.parametrize("kind", KINDS)
def test_the_next_turn_continues_from_the_last_answer(kind):
    harness, prompt = Harness(kind), text(10, 0)
    harness.cached(prompt, count=45)
    assert harness.cached(prompt + alone(prompt, 45) + text(5, 1)) == [48]


@pytest.mark.parametrize("kind", KINDS)
def test_a_long_prompt_hits_at_its_second_request(kind):
    harness = Harness(kind)
    assert [harness.cached(text(100, 0) + text(3, i))[0] for i in (1, 2)] == [0, 96]


def test_without_the_prefix_cache_nothing_is_shared():
    assert Harness("hybrid", slots=4, prefix_cache=False).cached(*[text(40, 0)] * 6, count=30) == [0] * 6


def test_a_long_prompt_does_not_stall_running_answers():
    harness = Harness("hybrid", steps=1)
    first = harness.submit([1, 2], 50)
    harness.step()
    second = harness.submit(text(600, 0), 1)
    for steps in range(1, 10):
        harness.step()
        assert (len(harness.tokens[first]), harness.tokens[second]) == (steps, [])
