"""Chooses an engine's sizes from its model, its device and any that the user gives."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import jax

from jax_ssm._core.checks import Arguments
from jax_ssm.models._decoding import bucket
from jax_ssm.models._limits import MOST_TOKENS, check_fits, device_memory
from jax_ssm.models._model import CausalLM
from jax_ssm.nn._experts import Experts
from jax_ssm.serving._runner import SCORED_AT_ONCE, allocator
from jax_ssm.serving._sizes import MOST_STEPS, PAGE, Shape, Sizes, pages_for
from jax_ssm.serving._weights import Weights


class _Defaults(NamedTuple):
    max_requests: int
    step_tokens: int
    cache_tokens: int  # at most


_ON_ACCELERATOR, _ON_CPU = _Defaults(256, 2048, 2**22), _Defaults(8, 256, 2**14)
_CONTEXT = 2**15  # of a model whose config states none
_SHORTEST_CONTEXT = 1024  # to which a lack of memory lowers the default
_UNKNOWN_MEMORY = 2**33  # bytes for the pool, on a device that does not report its memory
_MOST_REQUESTS, _MOST_STEP_TOKENS = 2**14, 2**20
_MOST_PROMPTS_AT_ONCE = 1024  # for `generate`
# The host takes milliseconds over a call's hundreds of arrays. So a call decodes until it has moved about this much.
_BYTES_A_CALL = 48e9
_MEASURED: WeakKeyDictionary[Any, tuple[int, int]] = WeakKeyDictionary()


class _Costs:
    """In bytes on each device.

    Attributes:
      memory: All that the device has.
      free: What the pool and a step's temporary arrays may take.
    """

    def __init__(self, model: CausalLM, weights: Weights) -> None:
        self.slot, self.page = _unit_bytes(weights)
        self.weights, self._model = _bytes(weights.leaves), model
        self._experts = [part for layer in model.layers for part in layer.parts.values() if isinstance(part, Experts)]

        devices: Any = weights.layout.home.addressable_devices
        device = min(devices, key=lambda device: device.id)
        self.on_cpu, self.memory = device.platform == "cpu", device_memory(device)
        used = (device.memory_stats() or {}).get("bytes_in_use", 0)
        self.free = self.memory / 4 if self.on_cpu else 0.9 * (self.memory - used)

    def scratch(self, rows: int, step_tokens: int) -> int:
        """An allowance for logits, activations and the backlogs of the recurrent layers."""
        routed = max((8 * each.rule.top_k * sum(each.routed.out_kernel.shape[1:]) for each in self._experts), default=0)
        activations = step_tokens * (128 * self._model.width + routed)
        return rows * (16 * self._model.vocabulary + self.slot // 12) + activations

    def pool(self, seats: int, slots: int, pages: int, max_length: int) -> int:
        return slots * self.slot + pages * self.page + (4 * seats * pages_for(max_length) if self.page else 0)

    def decoding_shape(self, rows: int) -> Shape:
        # A step does not read an expert that no row chooses.
        unread = sum(_bytes(each.routed) * (1 - each.rule.top_k / each.num_experts) ** rows for each in self._experts)
        steps = 1 if self.on_cpu else math.ceil(_BYTES_A_CALL / (self.weights - unread + 2 * rows * self.slot))
        return Shape(rows, 0, rows, min(steps, MOST_STEPS))


def for_serving(
    check: Arguments, model: CausalLM, weights: Weights, *, prefix_cache: bool, **given: int | None
) -> Sizes:
    """`given` has `max_requests`, `max_length`, `cache_tokens` and `step_tokens`, each None for its default."""
    seats, length, cache, step = (
        _check_size(check, name, given[name], most)
        for name, most in {
            "max_requests": _MOST_REQUESTS,
            "max_length": MOST_TOKENS,
            "cache_tokens": MOST_TOKENS,
            "step_tokens": _MOST_STEP_TOKENS,
        }.items()
    )
    costs = _Costs(model, weights)
    defaults = _ON_CPU if costs.on_cpu else _ON_ACCELERATOR
    step = step or max(defaults.step_tokens, 2 * (seats or 0))

    def budget(seats: int) -> tuple[float, float]:
        """The bytes for the pool, and how many slots fit beside the pages."""
        free = _UNKNOWN_MEMORY if costs.free == math.inf else costs.free
        free = max(free - costs.scratch(seats + SCORED_AT_ONCE // 2, step), 0)
        for_pages = 0 if not costs.page else pages_for(cache) * costs.page if cache else free / 2
        return free, max(free - for_pages, 0) / costs.slot if costs.slot else math.inf

    if seats is None:
        seats = defaults.max_requests
        # There should be 32 pages for each request, and some slots for the prefix cache.
        while seats > 1 and (budget(seats)[0] < 32 * seats * costs.page or budget(seats)[1] < 1.25 * seats):
            seats //= 2
    seats = min(seats, step)  # each takes a token of every step
    free, room = budget(seats)
    spare = int(max(min(room - seats, max(2 * seats, 8)), 2)) if prefix_cache else 0
    slots = seats + spare if costs.slot else 0

    context = length or _context(model)
    if costs.page and cache is None:
        wanted = min((2 if prefix_cache else 1) * seats * pages_for(context), defaults.cache_tokens // PAGE)
        fitting = int((free - slots * costs.slot) / costs.page)
        cache = max(min(wanted, fitting) * PAGE, length or min(context, _SHORTEST_CONTEXT))
    pages = pages_for(cache or 0) if costs.page else 0
    length = min(context, pages * PAGE) if pages else context
    needed = costs.weights + costs.pool(seats, slots, pages, length) + 4 * seats * model.vocabulary
    check_fits(check, needed, costs.memory, ["max_requests", *["max_length", "cache_tokens"] * bool(pages)])
    return Sizes(seats, length, slots, pages, _shapes(costs, seats, step), prefix_cache)


def for_prompts(check: Arguments, model: CausalLM, weights: Weights, lengths: Sequence[int], count: int) -> Sizes:
    """Room to add `count` tokens to prompts of these lengths, with two programs.

    One reads prompts and the other decodes, since no answer is wanted before all have ended. The sizes are powers of
    two, so that other prompts often have the same.
    """
    costs = _Costs(model, weights)
    needs = sorted((bucket(length + count, 256) for length in lengths), reverse=True)
    length = needs[0] if costs.page else 2 * MOST_TOKENS
    seats = min(bucket(len(lengths), 1), _MOST_PROMPTS_AT_ONCE)
    total, usual = bucket(sum(lengths), 128), (_ON_CPU if costs.on_cpu else _ON_ACCELERATOR).step_tokens
    # A double step reads a token a tenth faster, which makes up for its padding once there are several.
    step = max(2 * usual if total > 4 * usual and not costs.on_cpu else min(total, usual), 2 * seats)
    while True:
        pages = bucket(sum(needs[:seats]), 1) // PAGE if costs.page else 0
        needed = costs.pool(seats, seats, pages, length)
        if seats == 1 or needed + costs.scratch(seats, step) <= costs.free:
            break
        seats //= 2
    check_fits(check, costs.weights + needed, costs.memory, ["max_new_tokens", "the length of the longest prompt"])
    shapes = Shape(seats, 0, seats, 1 if costs.on_cpu else MOST_STEPS), Shape(0, seats, step)
    return Sizes(seats, length, seats if costs.slot else 0, pages, shapes, prefix_cache=False, penalties=False)


def _shapes(costs: _Costs, seats: int, step_tokens: int) -> tuple[Shape, ...]:
    """The small sizes lie far apart, since with few rows the time goes to reading the weights."""
    rows = {size for size in (1, 4, 8, 32, *(64 << i for i in range(8))) if size < seats} | {seats}
    prompts = min(seats, max(4, step_tokens // 64))
    mixed = [
        Shape(decoding, prompts, tokens)
        for decoding in ((seats // 8, seats) if seats >= 64 else (seats,))
        for tokens in (step_tokens >> i for i in range(4))
        if tokens == step_tokens or tokens >= max(64, 2 * decoding)
    ]
    return tuple(sorted([*map(costs.decoding_shape, rows), *mixed]))


def _check_size(check: Arguments, name: str, value: Any, most: int) -> int | None:
    if value is not None and check.integer(name, value, minimum=1) > most:
        check.fail(f"{name} is {value}, but must be at most {most}.")
    return None if value is None else int(value)


def _context(model: CausalLM) -> int:
    stated = model.config.get("max_position_embeddings")
    return min(stated, MOST_TOKENS) if type(stated) is int and stated > 1 else _CONTEXT


def _unit_bytes(weights: Weights) -> tuple[int, int]:
    """Of a slot and of a page. They are remembered, since `generate` makes an engine at every call."""
    probe = allocator(weights.layout, Sizes(1, PAGE, 1, 1, (), prefix_cache=False, penalties=False))
    if probe not in _MEASURED:
        # Only compiling shows how a mesh splits the pool.
        layers = (probe if len(weights.layout.home.device_set) > 1 else probe.eval_shape)(weights.leaves).layers
        _MEASURED[probe] = _bytes([each.by_slot for each in layers]), _bytes([each.by_page for each in layers])
    return _MEASURED[probe]


def _bytes(tree: Any) -> int:
    def on_one_device(x: Any) -> tuple[int, ...]:
        return x.sharding.shard_shape(x.shape) if isinstance(x, jax.Array) else x.shape

    return sum(math.prod(on_one_device(x)) * x.dtype.itemsize for x in jax.tree.leaves(tree))
