"""Computes how long a busy sender delays a send, so that more messages share one batch."""

SEND_INTERVAL_S = 0.003
BURST_SIZE = 16
_MAX_SINGLE_MESSAGE_BATCHES = 4
_SUSPENSION_S = 0.5


class Pacer:
    """A token bucket of BURST_SIZE sends that refills one per SEND_INTERVAL_S. Only an empty bucket delays."""

    def __init__(self) -> None:
        self._bucket_full_at = 0.0
        self._suspended_until = 0.0
        self._single_message_batch_count = 0  # Consecutive.

    def reserve_send(self, now: float) -> float:
        """Take one send from the bucket, and return the delay in seconds before that send."""
        if now < self._suspended_until:
            return 0.0
        self._bucket_full_at = max(self._bucket_full_at, now) + SEND_INTERVAL_S
        return max(0.0, self._bucket_full_at - now - BURST_SIZE * SEND_INTERVAL_S)

    def record_batch(self, message_count: int, now: float) -> None:
        """Record the size of a delayed batch, and suspend delays if `message_count` is repeatedly 1.

        Such batches indicate one client that sends requests sequentially, for which a delay only adds latency.
        """
        self._single_message_batch_count = 0 if message_count > 1 else self._single_message_batch_count + 1
        if self._single_message_batch_count == _MAX_SINGLE_MESSAGE_BATCHES:
            self._single_message_batch_count = 0
            self._suspended_until = now + _SUSPENSION_S
