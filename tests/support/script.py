"""Scripts: the tokens, delays and errors with which the mock vLLM engine responds to a request."""

import itertools
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import grpc

from tests.support.model import ModelFixture
from tests.support.waiting import wait_until


@dataclass
class Pause:
    seconds: float


class Latch:
    """Blocks the generation until the test calls `release`."""

    def __init__(self) -> None:
        self.reached_event = threading.Event()
        self.released_event = threading.Event()

    def release(self) -> None:
        self.released_event.set()

    def wait_until_reached(self) -> None:
        wait_until(self.reached_event.is_set, "the engine to reach the latch")


@dataclass
class Fail:
    """Ends the call with the status `code`, the first `times` times that it is reached."""

    code: grpc.StatusCode
    details: str = "scripted failure"
    times: float = float("inf")


@dataclass
class Finish:
    """Ends the generation with `reason` and no EOS token. A correct engine sends exactly one completion message."""

    reason: str
    completions: int = 1  # The number of GenerateComplete messages to send.


@dataclass
class RepeatForever:
    """Repeats the chunk `text` until the request is aborted or reaches its token limit."""

    text: str = " more"
    interval_s: float = 0.01


type Action = list[int] | Pause | Latch | Fail | Finish
type Step = str | Action | RepeatForever
type ScriptSource = str | Sequence[Step]


class Script:
    """The actions of one generation, followed by the EOS token.

    A string `source` is sent one token per chunk. In a list of steps, each string or list of ids is one chunk.
    """

    def __init__(self, model: ModelFixture, source: ScriptSource) -> None:
        self._model = model
        steps = [[token_id] for token_id in model.encode(source)] if isinstance(source, str) else source
        self._steps = [model.encode(step) if isinstance(step, str) else step for step in steps]

    def iterate_actions(self, skip_count: int = 0) -> Iterator[Action]:
        """Yield the actions that follow the first `skip_count` tokens."""
        for action in self._iterate_all_actions():
            if not skip_count:
                yield action
            elif isinstance(action, list):
                if remaining_ids := action[skip_count:]:
                    yield remaining_ids
                skip_count = max(0, skip_count - len(action))

    def _iterate_all_actions(self) -> Iterator[Action]:
        for step in self._steps:
            if isinstance(step, RepeatForever):
                yield from itertools.cycle([self._model.encode(step.text), Pause(step.interval_s)])
            else:
                yield step
        yield [self._model.eos_id]
