"""Handling the exceptions and values of a user's code safely.

That code may raise `SystemExit` or `KeyboardInterrupt`, and even its `repr` may raise. So callers
catch `BaseException`, and let through only what `is_from_signal` recognises.
"""

import dis
import threading
from collections.abc import Callable
from itertools import pairwise
from types import FrameType, TracebackType


def shown(value: object, to_text: Callable[[object], str] = repr) -> str:
    """A value's `repr` or `str`, even if its class has a broken one."""
    try:
        return to_text(value)
    except BaseException as error:
        if is_from_signal(error):
            raise
        return f"<{type(value).__name__} that cannot be printed>"


def is_from_signal(error: BaseException) -> bool:
    """Whether it is a real Ctrl-C, or the exit of a signal handler, which must end the program.

    Python runs a handler in the main thread, inside whichever code is running just then. So only
    the traceback tells its exception from one that this code raised itself.
    """
    is_exit = isinstance(error, SystemExit | KeyboardInterrupt)
    if not is_exit or threading.current_thread() is not threading.main_thread():
        return False
    entries: list[TracebackType] = []
    entry = error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    if any(_is_handler(inner.tb_frame, outer.tb_frame) for outer, inner in pairwise(entries)):
        return True
    if not isinstance(error, KeyboardInterrupt) or not entries:
        return False
    # Python's own handler has no frame: its exception appears where no `raise` is written.
    opcode = entries[-1].tb_frame.f_code.co_code[entries[-1].tb_lasti]
    return dis.opname[opcode] != "RAISE_VARARGS"


def _is_handler(frame: FrameType, interrupted: FrameType) -> bool:
    """A signal handler gets the frame that it interrupts as its last argument."""
    values = frame.f_locals.values()
    lasts = (value[-1] if type(value) is tuple and value else value for value in values)
    return any(last is interrupted for last in lasts)
