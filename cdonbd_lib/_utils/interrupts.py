"""Reliable cancellation: an interrupt stops the operation in all of its threads, even if Python swallows it.

Python discards a `KeyboardInterrupt` that is raised inside a finalizer or a C callback, and delivers it only to the
main thread. So the signal handler also sets a flag, which long loops test with `check_cancelled`.
"""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass
class _Operation:
    """The cancellation state that all threads of one operation share."""

    is_cancelled: bool = False
    defers_interrupts: bool = False

    def handle_signal(self, *_: object) -> None:
        self.is_cancelled = True
        if not self.defers_interrupts:
            raise KeyboardInterrupt


_OPERATION: ContextVar[_Operation | None] = ContextVar("operation", default=None)


@contextmanager
def handle_interrupts() -> Iterator[_Operation]:
    """Run the block as one operation, which SIGINT, SIGTERM or an exception cancels. Nested blocks share it."""
    if operation := _OPERATION.get():
        yield operation
        return
    operation = _Operation()
    signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    handled_signals = [signum for signum in signals if signal.getsignal(signum) is signal.default_int_handler]
    token = _OPERATION.set(operation)
    try:
        for signum in handled_signals:
            signal.signal(signum, operation.handle_signal)
        yield operation
        check_cancelled()
    except Exception:
        check_cancelled()  # extension modules can convert an interrupt into another exception
        raise
    finally:
        operation.is_cancelled = True  # stops any background thread that outlives the block
        _OPERATION.reset(token)
        for signum in handled_signals:
            signal.signal(signum, signal.default_int_handler)


@contextmanager
def defer_interrupts() -> Iterator[None]:
    """Run the block either completely or, if the operation is already canceled, not at all."""
    with handle_interrupts() as operation:
        operation.defers_interrupts = True
        try:
            check_cancelled()
            yield
        finally:
            operation.defers_interrupts = False
        check_cancelled()


def check_cancelled() -> None:
    """Raise `KeyboardInterrupt` if the current operation has been canceled."""
    if (operation := _OPERATION.get()) and operation.is_cancelled:
        raise KeyboardInterrupt from None
