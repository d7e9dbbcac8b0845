"""The observer pattern, for events within one process."""

from collections.abc import Callable


class Signal[**P, ResultT = None]:
    def __init__(self) -> None:
        self._listeners: list[Callable[P, ResultT]] = []

    def connect(self, listener: Callable[P, ResultT]) -> None:
        self._listeners.append(listener)

    def emit(self, *args: P.args, **kwargs: P.kwargs) -> list[ResultT]:
        """Call the listeners in the order of their connection, and return their results."""
        return [listener(*args, **kwargs) for listener in self._listeners]
