"""`attn doctor` for an environment other than its own. It needs no torch, so installing it replaces none."""

import argparse
import importlib.util
import os
import sys
from pathlib import Path


def main() -> int:
    sys.path.insert(0, str(Path(__file__).with_name("bundled")))
    from attn import doctor

    summary = "Find what is wrong with an attention stack, and its repair."
    parser = argparse.ArgumentParser(prog="attn-doctor", description=summary)
    doctor.configure(parser, python=_users_python())
    try:
        return doctor.run(parser.parse_args())
    except KeyboardInterrupt:
        return 130


def _users_python() -> str:
    """The first on PATH. uvx puts our own there, which counts only if torch is installed beside us."""
    own = os.path.dirname(sys.executable)
    folders = (folder for folder in os.get_exec_path() if os.path.abspath(folder) != own)
    pythons = (os.path.join(folder, name) for folder in folders for name in ("python", "python3"))
    if importlib.util.find_spec("torch"):
        return sys.executable
    return next((python for python in pythons if os.access(python, os.X_OK)), sys.executable)
