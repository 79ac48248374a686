"""Decides what each step computes: continuous batching (Yu and others, 2022) with chunked prefill.

Every request that is decoding gets a token. Prompts share the rest of the step, in the order of their arrival. Under
`generate`, whose programs do not mix the two, the prompts go first.
"""

import itertools
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jax_ssm.serving._memory import Memory
from jax_ssm.serving._request import Request
from jax_ssm.serving._sizes import MOST_STEPS, PAGE, Shape, Sizes, pages_for


class Row(NamedTuple):
    """A request's part in a call.

    Attributes:
      past: The tokens that it has read before.
      length: The tokens that it reads: a chunk of its prompt, or one at each step.
      samples: Whether the tokens that are picked belong to its answer.
      read: The slot to start from.
      write: The slot to end in.
      keep: How many steps update `read` in place, before the state moves to `write`.
    """

    request: Request
    past: int
    length: int
    samples: bool
    read: int
    write: int
    keep: int


class Plan(NamedTuple):
    """One call of a program.

    Attributes:
      admitted: The requests that have got their seats since the last plan, each with the pages of its cached prefix.
      new_pages: The entries to add to the page table, each a seat, an index and a page.
    """

    shape: Shape
    decoding: list[Row]
    prompts: list[Row]
    admitted: list[tuple[Request, list[int]]]
    new_pages: list[tuple[int, int, int]]


class Scheduler:
    def __init__(self, sizes: Sizes) -> None:
        self.sizes, self.memory = sizes, Memory(sizes)
        self.waiting: OrderedDict[int, Request] = OrderedDict()
        self.running: dict[int, Request] = {}  # in the order of admission
        self.preemptions = 0

    def add(self, request: Request) -> None:
        self.memory.find_branch(request, lambda id: self.running.get(id) or self.waiting.get(id))
        self.waiting[request.id] = request

    def remove(self, request: Request) -> None:
        if self.running.pop(request.id, None):
            self.memory.release(request)
        self.waiting.pop(request.id, None)

    def restart(self) -> None:
        """Forgets the pool's contents and the steps in flight. The unfinished requests will be recomputed."""
        self.memory, self.running, self.waiting = Memory(self.sizes), {}, OrderedDict(self.running | self.waiting)
        for request in self.waiting.values():
            request.vacate()
            request.pending = request.in_flight = 0

    def plan(self) -> Plan | None:
        """The next call, if any request can move before the results of the last one are known."""
        decoding, reading = self._sort_running()
        admitted: list[tuple[Request, list[int]]] = []
        beside = decoding if self.sizes.mixes else []
        chunks = self._fill(itertools.chain(reading, self._admit(admitted)), self.sizes.step_tokens - len(beside))
        if chunks:
            decoding = beside
            shape = self.sizes.mixed_shape(len(decoding), len(decoding) + sum(count for _, count in chunks))
        elif decoding:
            shape = self.sizes.decoding_shape(len(decoding))
        else:
            return None

        plan = Plan(shape, [], [], admitted, [])
        for request in decoding:
            plan.decoding.append(self._decode(request, shape.steps))
        room = shape.tokens - len(decoding)
        for request, count in chunks:
            if room > 0:
                plan.prompts.append(self._read(request, min(count, room)))
            room -= count
        self._commit(plan)
        return plan

    def complete(self, row: Row, verified: int) -> None:
        """Records that a row has run, and that the first `verified` of its tokens gave finite logits."""
        request = row.request
        request.in_flight -= 1
        if request.seat >= 0:
            self.memory.verify(request, row.past + verified)

    def _sort_running(self) -> tuple[list[Request], list[Request]]:
        """Those that decode, which get the pages for that, and those that read a prompt."""
        decoding, reading = [], []
        for request in list(self.running.values()):
            if request.seat < 0:  # preempted just now
                break
            length = len(request.tokens) + request.pending
            if 0 < request.position == length - 1 and length < request.limit:
                if self._grow(request, min(request.position + MOST_STEPS, request.limit - 1)):
                    decoding.append(request)
            elif request.position < request.prompt_length or length < request.limit:
                reading.append(request)
        return decoding, reading

    def _grow(self, request: Request, tokens: int) -> bool:
        """Preempts the newest requests until there is room. The oldest always gets it, as each fits alone."""
        while not self.memory.grow(request, tokens):
            _, newest = self.running.popitem()
            self.memory.release(newest)
            self.waiting[newest.id] = newest
            self.waiting.move_to_end(newest.id, last=False)
            self.preemptions += 1
            if newest is request:
                return False
        return True

    def _fill(self, requests: Iterable[Request], room: int) -> list[tuple[Request, int]]:
        """Chunks of prompts for this many tokens. It asks for no request that it has no room for."""
        chunks, most = [], self.sizes.step_prompts
        for request in requests:
            chunks.append((request, min(self.memory.next_stop(request) - request.position, room)))
            room -= chunks[-1][1]
            if room == 0 or len(chunks) == most:
                break
        return chunks

    def _admit(self, admitted: list[tuple[Request, list[int]]]) -> Iterator[Request]:
        """Admits waiting requests in order, one for each that is asked for, and lists them in `admitted`.

        It passes over those whose prefix another request is about to compute.
        """
        memory = self.memory
        if not (self.waiting and memory.seats.available):
            return
        coming = {key for each in self.running.values() if each.branches for key in memory.missing_branches(each)}
        for request in list(itertools.islice(self.waiting.values(), 4 * self.sizes.seats)):
            wanted = memory.missing_branches(request)
            if coming.isdisjoint(wanted):
                # A preempted request resumes once its last tokens are known. The spare pages let the others go on.
                if request.in_flight or not (memory.seats.available and memory.admit(request, len(self.running))):
                    return
                self.running[request.id] = self.waiting.pop(request.id)
                admitted.append((request, request.pages[: request.listed]))
                yield request
            coming |= wanted

    def _decode(self, request: Request, steps: int) -> Row:
        past, count = request.position, min(steps, request.limit - 1 - request.position)
        read, keep = request.slot, -past % PAGE
        if request.source >= 0:
            read, keep = request.source, 0
        elif keep >= count or not self.memory.save_checkpoint(request, past + keep):
            keep = 0
        request.pending += count
        return Row(request, past, count, True, read, request.slot, keep)

    def _read(self, request: Request, count: int) -> Row:
        samples = request.position + count == len(request.tokens) < request.limit
        read = request.slot if request.source < 0 and request.position else request.source
        request.pending += samples
        return Row(request, request.position, count, samples, read, request.slot, 0)

    def _commit(self, plan: Plan) -> None:
        for row in plan.decoding + plan.prompts:
            request = row.request
            request.position += row.length
            request.in_flight += 1
            if request.listed * PAGE < request.position and request.pages:
                first, request.listed = request.listed, pages_for(request.position)
                plan.new_pages.extend((request.seat, i, request.pages[i]) for i in range(first, request.listed))
            self.memory.drop_source(request)  # whoever takes that slot from here on writes it in a later call
        for row in plan.prompts:
            self.memory.save_branch(row.request)
