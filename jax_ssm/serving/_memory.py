"""Which request holds which pages and slots, and the prefix cache.

A prefix can be reused if the pool has all its pages, and a recurrent state at exactly its end. Every full page is
shared. A state is large, so one is kept only where it is likely to be used: where two prompts are seen to branch, at
the end of a long prompt, and at the end of an answer. Keeping it copies nothing, since the request's next step reads
that slot and writes another. Pages and states are evicted separately.

Pages are keyed by a chain of hashes, as in vLLM. Where to keep states follows Marconi (Pan and others, 2025).
"""

from collections import OrderedDict
from collections.abc import Callable

from jax_ssm.serving._allocator import Allocator
from jax_ssm.serving._request import Request, Saved
from jax_ssm.serving._sizes import PAGE, Sizes, pages_for

_MOST_BRANCHES = 4  # each may cost a request one more step
_FEWEST_SEEN, _MOST_SEEN = 2**10, 2**17  # the pages of recent prompts in which branches are sought


class Memory:
    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self.seats, self.slots, self.pages = Allocator(sizes.seats), Allocator(sizes.slots), Allocator(sizes.pages)
        self._seen: OrderedDict[bytes, int] = OrderedDict()  # for the key of a prefix, a request that had it
        self._most_seen = min(max(4 * sizes.seats * pages_for(sizes.max_length), _FEWEST_SEEN), _MOST_SEEN)

    def find_branch(self, request: Request, unfinished: Callable[[int], Request | None]) -> None:
        """Notes where a new prompt leaves the earlier ones, in both that request and the one that it leaves."""
        if not self.sizes.prefix_cache:
            return
        branch, other = 0, None
        for position in range(PAGE, request.prompt_length + 1, PAGE):
            seen = self._seen.pop(key := request.key(position), None)
            earlier = None if seen is None else unfinished(seen)
            if seen is not None and position < request.prompt_length:
                branch, other = position, earlier
            self._seen[key] = (earlier or request).id
        while len(self._seen) > self._most_seen:
            self._seen.popitem(last=False)
        if branch:
            request.branches.add(branch)
        if other and other.position < branch and len(other.branches) < _MOST_BRANCHES:
            other.branches.add(branch)

    def missing_branches(self, request: Request) -> set[bytes]:
        """The keys of the branches that the request has yet to pass, and that are not cached."""
        cached = (self.slots if self.sizes.slots else self.pages).by_key
        keys = (request.key(position) for position in request.branches if position > request.verified)
        return set() if request.scoring else {key for key in keys if key not in cached}

    def admit(self, request: Request, spare_pages: int) -> bool:
        """Gives the request a seat, its longest cached prefix, and room for its tokens, if `spare_pages` remain."""
        position, pages, source = self._longest_prefix(request)
        new_pages = pages_for(len(request.tokens)) - len(pages) if self.sizes.pages else 0
        needed = new_pages + sum(not self.pages.is_held(page) for page in pages) + spare_pages
        if self.sizes.pages and needed > self.pages.available:
            return False
        if self.sizes.slots and 1 + (source >= 0 and not self.slots.is_held(source)) > self.slots.available:
            return False

        for page in pages:
            self.pages.hold(page)
        if source >= 0:
            self.slots.hold(source)
        request.seat, request.slot = self.seats.take(), self.slots.take() if self.sizes.slots else -1
        request.listed, request.pages = len(pages), pages + [self.pages.take() for _ in range(new_pages)]
        request.position, request.verified, request.source = position, position, source
        if request.cached_tokens is None:
            request.cached_tokens = position
        if self.sizes.prefix_cache and request.prompt_length - position > self.sizes.step_tokens:
            request.branches.add((request.prompt_length - 1) // PAGE * PAGE)
            request.branches.discard(0)
        return True

    def grow(self, request: Request, tokens: int) -> bool:
        """Gives the request pages for this many tokens, if there are enough."""
        while self.sizes.pages and len(request.pages) * PAGE < tokens:
            if not self.pages.available:
                return False
            request.pages.append(self.pages.take())
        return True

    def next_stop(self, request: Request) -> int:
        """The position that the request's next chunk may reach."""
        branches = request.branches if self.sizes.slots else ()
        return min((each for each in branches if each > request.position), default=len(request.tokens))

    def save_branch(self, request: Request) -> None:
        """If the planned chunk ends at a branch, keeps the state there. The request goes on in another slot."""
        if request.position in request.branches and self.slots.available:
            request.saved.append(Saved(request.position, request.slot))
            request.source, request.slot = request.slot, self.slots.take()
            self.slots.hold(request.source)

    def save_checkpoint(self, request: Request, position: int) -> bool:
        """Moves the request to another slot at `position`, unless that would take the room of many cached prefixes."""
        reserve = self.seats.available + (self.sizes.slots - self.sizes.seats) // 2
        if not (self.sizes.prefix_cache and self.sizes.slots and self.slots.available > reserve):
            return False
        request.checkpoints.append(Saved(position, request.slot))
        request.slot = self.slots.take()
        return True

    def drop_source(self, request: Request) -> None:
        if request.source >= 0:
            self.slots.drop(request.source)
            request.source = -1

    def verify(self, request: Request, position: int) -> None:
        """Shares what the request has computed up to `position`. Any sooner, a NaN could spread to other requests."""
        first, request.verified = request.verified // PAGE, position
        if self.sizes.prefix_cache and self.sizes.pages:
            for i in range(first, position // PAGE):
                self.pages.share(request.pages[i], request.key((i + 1) * PAGE))
        while request.saved and request.saved[0].position <= position:
            self._leave(request, request.saved.pop(0))
        while len(request.checkpoints) > 1 and request.checkpoints[1].position <= position:
            self.slots.drop(request.checkpoints.pop(0).slot)

    def release(self, request: Request) -> None:
        """Takes back all that the request holds. Steps run in order, so those in flight may still use it."""
        self.drop_source(request)
        for saved in request.saved + request.checkpoints:
            self._leave(request, saved)
        for page in reversed(request.pages):  # so that the end of a prefix is evicted before its start
            self.pages.drop(page)
        if request.slot >= 0:
            self.slots.drop(request.slot)
        self.seats.drop(request.seat)
        request.vacate()

    def _leave(self, request: Request, saved: Saved) -> None:
        if saved.position <= request.verified:
            self.slots.share(saved.slot, request.key(saved.position))
        self.slots.drop(saved.slot)

    def _longest_prefix(self, request: Request) -> tuple[int, list[int], int]:
        """Its length, its pages, and its slot or -1. It leaves at least one token to read."""
        length, pages, slot = 0, [], -1
        if self.sizes.prefix_cache and not request.scoring:
            for position in range(PAGE, len(request.tokens), PAGE):
                key = request.key(position)
                if self.sizes.pages:
                    if key not in self.pages.by_key:
                        break
                    pages.append(self.pages.by_key[key])
                if key in self.slots.by_key or not self.sizes.slots:
                    length, slot = position, self.slots.by_key.get(key, -1)
        return length, pages[: length // PAGE], slot
