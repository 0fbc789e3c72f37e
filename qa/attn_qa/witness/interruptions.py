"""Tell the job's own exceptions from ours. A signal's handler runs, and may raise, in any Python frame."""

import itertools
import traceback


def pass_on(error: BaseException) -> None:
    """Raises it again if a handler raised it: only such a function is given its caller's frame."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for interrupted, frame in itertools.pairwise(frames):
        for value in list(frame.f_locals.values()):
            if value is interrupted or (type(value) is tuple and any(x is interrupted for x in value)):
                raise error
