"""Report the project's files that a process ran without pytest: as a script, or as unittest does."""

import atexit
import os
import sys

from . import events


def report() -> None:
    if sys.argv and sys.argv[0].endswith(".py"):  # Now, since a rank may end without its exit handlers.
        events.write("python files", files=[os.path.abspath(sys.argv[0])])
    atexit.register(_report_modules)


def imported_files() -> list[str]:
    """Those under the matrix's folder, and outside the venv."""
    files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    own = [file for file in files if isinstance(file, str) and file.startswith(events.SETTINGS["root"])]
    return [file for file in own if not file.startswith(sys.prefix)]


def _report_modules() -> None:
    if not events.session:  # pytest says for itself what it collected.
        events.write("python files", files=imported_files())
