"""The retry policy for failed attempts."""

from tokenbus.schemas.bus_messages import ResumeState
from tokenbus.schemas.errors import ErrorInfo
from tokenbus.schemas.request import ChatInput, InferenceRequest

MAX_RETRIES = 5  # Consecutive attempts that produce no token.
BASE_RETRY_DELAY_S = 0.05
RESUBMIT_TIMEOUT_S = 20  # How long a retry waits for a worker or engine to return.


def is_resumable(request: InferenceRequest) -> bool:
    """Return whether a new engine call that has the earlier output in its prompt continues as the first one would.

    It would not with a grammar, a seed or penalties, because an engine starts their state at the end of the prompt.
    """
    sampling = request.params.sampling
    is_seeded = sampling.seed is not None and sampling.temperature != 0
    is_constrained = isinstance(request.input, ChatInput) and request.input.is_constrained
    return not (is_constrained or is_seeded or sampling.frequency_penalty or sampling.presence_penalty)


def can_start_engine_call(request: InferenceRequest, resume_state: ResumeState) -> bool:
    return not resume_state.token_ids or is_resumable(request)


def should_retry(error_info: ErrorInfo, *, failure_count: int) -> bool:
    """`failure_count` is the number of earlier failures since the last token."""
    return error_info.is_retryable and failure_count < MAX_RETRIES


def get_max_retry_delay(failure_count: int) -> float:
    """Return the exponential backoff in seconds, before jitter."""
    return BASE_RETRY_DELAY_S * 2.0**failure_count
