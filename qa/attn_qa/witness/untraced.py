"""Keep Dynamo from compiling the witness.

After a graph break it takes every Python frame that starts, ours too. The job would then have other graphs.
"""

from collections.abc import Callable
from typing import Any

_frames: Any = None  # Dynamo's switchboard, once torch is imported.
_callback: Any = None
_waiting: list[Any] = []


def begin(torch: Any) -> None:
    global _frames, _callback
    _frames = torch._C._dynamo.eval_frame
    _callback = getattr(_frames, "get_eval_frame_callback", None)  # Older releases lack it.
    hide(run, is_idle, _resumed, *_waiting)


def hide(*functions: Any) -> None:
    """Their own frames are left alone. Those that they call are not."""
    if _frames is None:
        _waiting.extend(functions)
    elif hasattr(_frames, "set_code_exec_strategy"):
        strategy = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, _frames._FrameAction.DEFAULT)
        for function in functions:
            _frames.set_code_exec_strategy(function.__code__, strategy)
    else:  # Before torch 2.7.
        for function in functions:
            _frames.skip_code(function.__code__)


def run(work: Callable[..., Any], first: Any, theirs: Callable[..., Any], *rest: Any) -> Any:
    """`work(first, theirs, *rest)`, with Dynamo off for all but the job's own function `theirs`."""
    if _frames is None or not (tracer := _frames.set_eval_frame(None)):
        if _frames is not None and tracer is False:  # It only runs what it has compiled.
            _frames.set_eval_frame(False)
        return work(first, theirs, *rest)
    try:
        return work(first, lambda *args, **kwargs: _resumed(tracer, theirs, args, kwargs), *rest)
    finally:
        _frames.set_eval_frame(tracer)


def is_idle() -> bool:
    """Whether Dynamo takes no frame of this thread now."""
    return _frames is None or (_callback is not None and not _callback())


def _resumed(tracer: Any, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    _frames.set_eval_frame(tracer)
    try:
        return function(*args, **kwargs)
    finally:
        _frames.set_eval_frame(None)
