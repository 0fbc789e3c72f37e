"""The rules that span an environment's fields."""

from collections.abc import Iterator

from attn_qa.model.environment import Environment
from attn_qa.model.violation import Violation


def violations(environment: Environment) -> Iterator[Violation]:
    if environment.extras and not environment.uv_lock:
        yield ("extras",), "extras come from a uv.lock; add `uv_lock`, or remove them"
    for index, external in enumerate(environment.external):
        if external.index and external.sdist:
            yield ("external", index), "has both `index` and `sdist`; expected at most one"
        if external.name in (other.name for other in environment.external[:index]):
            yield ("external", index), f"{external.name} is listed twice; expected each package once"
