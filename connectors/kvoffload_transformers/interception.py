"""Steps into the first forward pass that this thread makes through a model, and into no other."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_REGISTRATION = threading.Lock()  # torch numbers its hooks with a counter that is not thread-safe


@contextmanager
def first_forward(
    model: Any, before: Callable[[dict[str, Any]], dict[str, Any]], after: Callable[[], None]
) -> Iterator[None]:
    """Hook only this thread's next forward pass, so decoding runs as it would. `before` may replace its inputs."""
    thread = threading.get_ident()
    handles: list[Any] = []

    def remove() -> None:
        while handles:
            handles.pop().remove()

    # Another thread can meet this hook half registered, and then calls it without `kwargs`.
    def on_entry(module: Any, args: tuple[Any, ...], kwargs: Any = None) -> Any:
        if threading.get_ident() != thread:
            return None
        remove()
        kwargs = before(kwargs)
        with _REGISTRATION:
            handles.append(model.register_forward_hook(on_exit))
        return args, kwargs

    def on_exit(module: Any, args: tuple[Any, ...], output: Any) -> None:
        if threading.get_ident() == thread:
            remove()
            after()

    with _REGISTRATION:
        handles.append(model.register_forward_pre_hook(on_entry, with_kwargs=True))
    try:
        yield
    finally:
        remove()
