"""Starts the witness under `attn-qa run`, then the sitecustomize that this one hides.

Any Python that the command starts reads this file, so it keeps to syntax that all of them know.
"""

import os
import sys

_folder = os.path.dirname(os.path.abspath(__file__))
try:
    if sys.version_info >= (3, 10):  # noqa: UP036
        __import__("attn_qa_plugin").start()
finally:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _folder]
    _ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as _error:
        sys.modules["sitecustomize"] = _ours
        if "sitecustomize" not in str(_error):
            raise
