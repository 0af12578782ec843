"""Making sure that Ctrl-C stops a job."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def remembering_ctrl_c() -> Iterator[Callable[[], None]]:
    """Yields a function that raises KeyboardInterrupt if Ctrl-C was pressed. The block's end calls it too.

    Python raises that error in whatever code is running. If this is a finalizer, a weak reference's callback
    or code that a C function has called, the error may be dropped there, and the job would carry on.
    """
    pressed = False

    def on_ctrl_c(*_: object) -> None:
        nonlocal pressed
        pressed = True
        raise KeyboardInterrupt

    def stop_if_pressed() -> None:
        if pressed:
            raise KeyboardInterrupt

    is_ours_to_set = (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    )
    if is_ours_to_set:
        signal.signal(signal.SIGINT, on_ctrl_c)
    try:
        yield stop_if_pressed
    finally:
        if is_ours_to_set:
            signal.signal(signal.SIGINT, signal.default_int_handler)
    stop_if_pressed()
