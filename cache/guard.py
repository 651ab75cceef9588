"""Keeps the cache sound when an exception, such as Ctrl-C, arrives in the middle of a change."""

from collections.abc import Callable


class Guard:
    """Every change is made inside `with`, which marks the cache until the change is complete.

    Nothing is undone when an exception arrives, since the undoing could be interrupted too. The mark just stays, and
    the next call finds it and rebuilds. So whatever refuses a call must do that before `with`.
    """

    def __init__(self, rebuild: Callable[[], None]) -> None:
        self._rebuild = rebuild
        self._marked = False

    def check(self) -> None:
        """Each call starts with this."""
        if self._marked:
            self._rebuild()
            self._marked = False

    def __enter__(self) -> None:
        self._marked = True

    def __exit__(self, error_type: type | None, *_: object) -> None:
        self._marked = error_type is not None
