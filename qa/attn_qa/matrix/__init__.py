"""matrix.yaml as typed records. Nothing here changes a file or starts a process."""

from attn_qa.matrix.document import MatrixError
from attn_qa.matrix.fields import Direction, Generation, Kernel, Trigger
from attn_qa.matrix.loader import load, loads
from attn_qa.matrix.records import Architecture, Ci, Environment, External, Level, Matrix, Step, Suite
from attn_qa.matrix.rules import choices

__all__ = [
    "Architecture",
    "Ci",
    "Direction",
    "Environment",
    "External",
    "Generation",
    "Kernel",
    "Level",
    "Matrix",
    "MatrixError",
    "Step",
    "Suite",
    "Trigger",
    "choices",
    "load",
    "loads",
]
