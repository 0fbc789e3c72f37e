"""Keep the witness on the path of a child that Python code starts with a PYTHONPATH of its own."""

import functools
import os
from typing import Any

from . import events


def follow(subprocess: Any) -> None:
    start = subprocess.Popen.__init__

    @functools.wraps(start)
    def start_witnessed(process: Any, *args: Any, **kwargs: Any) -> None:
        variables = os.environ if kwargs.get("env") is None else kwargs["env"]
        ours, path = events.SETTINGS["python_path"], variables.get("PYTHONPATH", "")
        if variables.get(events.RUN_VARIABLE) == events.FOLDER and ours not in os.fsdecode(path):
            kwargs["env"] = {
                **variables,
                "PYTHONPATH": os.pathsep.join(filter(None, [ours, os.fsdecode(path)])),
            }
        start(process, *args, **kwargs)

    subprocess.Popen.__init__ = start_witnessed
