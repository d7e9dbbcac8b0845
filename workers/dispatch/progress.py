"""Judges an engine by whether it gives any request a token. No I/O.

A request without output is no evidence of a fault: it may be queued, in prefill or not streamed. After a period without
any output, the engine therefore gets a probe, which is a request for one token.
"""

from typing import Literal

CHECK_INTERVAL_S = 1.0
PROBE_DELAY_S = 10.0
SUSPICION_DELAY_S = 15.0
STALL_TIMEOUT_S = 30.0  # Extended by the time that the longest prompt may spend in prefill.
MIN_PREFILL_TOKENS_PER_S = 500
# If no other engine can take over, a wrong verdict fails the requests instead of moving them.
SOLE_ENGINE_TIMEOUT_FACTOR = 10
# A request with at most this `max_tokens` ends within STALL_TIMEOUT_S, so it shows progress without being streamed.
MAX_SHORT_OUTPUT_TOKENS = 256
FREQUENT_COMPLETION_COUNT = 20  # Per CHECK_INTERVAL_S. At this rate, completions alone show progress.
_MAX_UNOBSERVED_PER_OBSERVED = 8

# "silent" needs a probe, "suspect" is also avoided by new requests, and "stalled" also loses its running requests.
type ProgressState = Literal["ok", "silent", "suspect", "stalled"]


class ProgressMonitor:
    def __init__(self) -> None:
        self.state: ProgressState = "ok"
        # Summed from timer ticks, so that a pause of this process does not count against the engine.
        self._silence_s = 0.0
        self._message_count = 0
        self._completion_count = 0  # Since the last tick.
        self._previous_completion_count = 0

    @property
    def has_frequent_completions(self) -> bool:
        return max(self._completion_count, self._previous_completion_count) >= FREQUENT_COMPLETION_COUNT

    def record_completion(self) -> None:
        self._completion_count += 1

    def reset(self) -> None:
        self.state = "ok"
        self._silence_s = 0.0

    def record_tick(self, *, message_count: int, longest_prompt_tokens: int, has_alternative: bool) -> None:
        """Update `state`. Call this every CHECK_INTERVAL_S.

        `message_count` is the engine's total of output messages to all dispatchers. `longest_prompt_tokens` is 0 if
        it runs no request. `has_alternative` is whether another engine could take over its requests.
        """
        self._previous_completion_count = self._completion_count
        self._completion_count = 0
        if message_count != self._message_count:
            self._message_count = message_count
            self.reset()
            return
        if self.state == "stalled" or (self.state == "ok" and not longest_prompt_tokens):
            return
        self._silence_s += CHECK_INTERVAL_S
        timeout_s = STALL_TIMEOUT_S + longest_prompt_tokens / MIN_PREFILL_TOKENS_PER_S
        if not has_alternative:
            timeout_s *= SOLE_ENGINE_TIMEOUT_FACTOR
        if self._silence_s >= timeout_s:
            self.state = "stalled"
        elif self._silence_s >= SUSPICION_DELAY_S:
            self.state = "suspect"
        elif self._silence_s >= PROBE_DELAY_S:
            self.state = "silent"


def can_add_unobserved_request(*, unobserved_count: int, running_count: int, slot_count: int) -> bool:
    """Return whether one more long request may run without streaming, which is cheaper but shows no progress.

    If such requests filled the engine, the probe would queue behind them. They are therefore limited to half of
    `slot_count`, which is 0 if unknown. The KV cache may hold fewer, so some are streamed below that limit too.
    """
    observed_count = running_count - unobserved_count
    return unobserved_count < min(max(1, slot_count // 2), _MAX_UNOBSERVED_PER_OBSERVED * (observed_count + 1))
