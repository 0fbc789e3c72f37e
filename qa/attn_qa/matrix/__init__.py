"""Read matrix.yaml into the records of `model`. Nothing here changes a file or starts a process."""

from attn_qa.matrix.document import MatrixError
from attn_qa.matrix.loader import load, loads
from attn_qa.model.architecture import Architecture
from attn_qa.model.ci import Ci
from attn_qa.model.environment import Environment, External
from attn_qa.model.fields import Direction, Generation, Kernel, Trigger
from attn_qa.model.kernel import KernelFamily
from attn_qa.model.matrix import Matrix
from attn_qa.model.suite import Level, Step, Suite
from attn_qa.model.violation import choices

__all__ = [
    "Architecture",
    "Ci",
    "Direction",
    "Environment",
    "External",
    "Generation",
    "Kernel",
    "KernelFamily",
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
