"""Run the pinned actionlint on this repository's workflows, or on the files given."""

import subprocess
import sys

from conda_tools import ROOT, executable

if __name__ == "__main__":
    workflows = sys.argv[1:] or sorted(str(path) for path in ROOT.glob(".github/workflows/*.yml"))
    sys.exit(subprocess.run([executable("actionlint"), *workflows], check=False).returncode)
