"""The decoding loop. It starts each step before it reads the results of the last, to keep the device busy."""

from collections.abc import Container
from typing import NamedTuple

import numpy as np
from jax import Array

from jax_ssm._ops.sample.api import count_tokens
from jax_ssm._ops.sample.settings import NOT_FINITE
from jax_ssm.serving._inputs import pack
from jax_ssm.serving._output import Answer, Output
from jax_ssm.serving._runner import Runner
from jax_ssm.serving._scheduler import Plan, Row, Scheduler


class _Flight(NamedTuple):
    """A call whose results have not been read.

    Attributes:
      scored: The requests whose prompts it scores, each with its number of rows in `scores`.
    """

    plan: Plan
    report: Array
    scored: list[tuple[Answer, int]]
    scores: list[Array]


class Loop:
    """Runs requests that have been checked.

    Attributes:
      answers: By id, those of the requests whose last output has not been taken.
    """

    def __init__(self, runner: Runner, vocabulary: int) -> None:
        self.runner, self.scheduler, self._vocabulary = runner, Scheduler(runner.sizes), vocabulary
        self.answers: dict[int, Answer] = {}
        self._moved: dict[int, Answer] = {}
        self._flight: _Flight | None = None

    def add(self, answer: Answer) -> None:
        request = answer.request
        self.answers[request.id] = answer
        if request.limit > request.prompt_length or request.scoring:
            self.scheduler.add(request)
        else:
            self.end(answer, "length")

    def end(self, answer: Answer, reason: str) -> None:
        answer.finish_reason = answer.finish_reason or reason
        self._moved[answer.request.id] = answer
        self.scheduler.remove(answer.request)

    def advance(self) -> None:
        """Starts a step, and waits for the one before."""
        try:
            plan = self.scheduler.plan()
            landing, self._flight = self._flight, plan and self._start(plan)
            if landing:
                self._land(landing)
        except BaseException:  # such as Ctrl-C. The pool may no longer hold what the scheduler believes.
            self.release()
            raise
        if not (self.scheduler.running or self.scheduler.waiting):
            self._flight = None

    def take_outputs(self, ids: Container[int] | None = None) -> list[Output]:
        """What is new for these requests, or for all."""
        outputs = [self._moved.pop(id).output() for id in list(self._moved) if ids is None or id in ids]
        for output in outputs:
            if output.finish_reason:
                del self.answers[output.id]
        return outputs

    def forget(self) -> None:
        """Empties the prefix cache."""
        self._flight = None
        self.scheduler.restart()

    def release(self) -> None:
        self.forget()
        self.runner.release()

    def _start(self, plan: Plan) -> _Flight:
        with self.runner.weights.under_mesh():
            for request, pages in plan.admitted:
                if pages:
                    self.runner.set_pages(request.seat, pages)
                if request.penalized:
                    prompt, answer = np.split(np.array(request.tokens), [request.prompt_length])
                    self.runner.set_counts(request.seat, count_tokens(prompt, answer, self._vocabulary))
            report, hidden = self.runner.run(plan.shape, pack(plan))
            scored, rows = self._rows_to_score(plan)
            return _Flight(plan, report, scored, self.runner.score(hidden, np.concatenate(rows)) if rows else [])

    def _rows_to_score(self, plan: Plan) -> tuple[list[tuple[Answer, int]], list[np.ndarray]]:
        scored, rows, offset = [], [], len(plan.decoding)
        for request, past, length, *_ in plan.prompts:
            answer = self.answers[request.id]
            if request.scoring and (span := answer.unscored(past, past + length)):
                places, successors = np.array(span) - past + offset, request.tokens[span.start + 1 : span.stop + 1]
                settings = np.tile(request.settings, (len(span), 1))
                rows.append(np.column_stack([places, successors, settings]).astype(np.int32))
                scored.append((answer, len(span)))
            offset += length
        return scored, rows

    def _land(self, flight: _Flight) -> None:
        plan, report = flight.plan, np.asarray(flight.report).swapaxes(0, 1)
        scores = np.concatenate([np.asarray(each) for each in flight.scores]) if flight.scores else np.empty(0)
        for answer, count in flight.scored:
            if not answer.finish_reason:
                answer.add_prompt_scores(scores[:count])
            scores = scores[count:]
        tokens = report[:, :, 0].tolist()
        for i, row in enumerate(plan.decoding):
            self._land_row(row, tokens[i][: row.length], report[i])
        for i, row in enumerate(plan.prompts, plan.shape.decoding):
            self._land_row(row, tokens[i], report[i])

    def _land_row(self, row: Row, tokens: list[int], report: np.ndarray) -> None:
        request = row.request
        if (answer := self.answers.get(request.id)) is None:
            return
        if not answer.finish_reason:
            if row.samples:
                request.pending -= len(tokens)
                taken = answer.add_tokens(tokens, report)
            else:
                taken = int(tokens[0] != NOT_FINITE)
                if not taken or request.limit == row.past + row.length:
                    answer.finish_reason = "length" if taken else "error"
            self.scheduler.complete(row, taken and row.length - len(tokens) + taken)
        if answer.finish_reason:
            self.end(answer, answer.finish_reason)
        elif row.samples:
            self._moved[request.id] = answer
