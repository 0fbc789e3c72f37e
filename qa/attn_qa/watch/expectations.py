"""What --expect and --forbid ask for, and whether a command's calls met it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from pydantic import ValidationError

from attn_qa.errors import QaError
from attn_qa.model.fields import Direction
from attn_qa.model.kernel import BUILT_IN, KernelFamily
from attn_qa.model.violation import choices
from attn_qa.model.wording import some
from attn_qa.run.calls import Call, Calls


class NamedKernel(NamedTuple):
    """A kernel as the command line names it."""

    kernel: str
    direction: Direction | None

    def matches(self, call: Call) -> bool:
        return call.kernel == self.kernel and self.direction in (None, call.direction)

    def __str__(self) -> str:
        return " ".join(filter(None, self))


def parse(text: str, families: Mapping[str, KernelFamily]) -> NamedKernel:
    kernel, _, suffix = text.rpartition(":")
    # In `pkg:backward`, that is a function's name.
    if suffix in ("forward", "backward") and (kernel in families or ":" in kernel.rstrip(":")):
        named = NamedKernel(kernel, "forward" if suffix == "forward" else "backward")
    else:
        named = NamedKernel(text, None)
    if family := families.get(named.kernel):
        if named.direction and not getattr(family, named.direction):
            raise QaError(
                f"{named.kernel} has no {named.direction} entry point, so {text} cannot be witnessed"
            )
    elif ":" not in text or kernel in families:
        raise QaError(f"no kernel is named {text}; {choices(text, families)}, or module:function")
    return named


def own_families(
    names: Sequence[NamedKernel], families: Mapping[str, KernelFamily]
) -> dict[str, KernelFamily]:
    """One for each module:function or namespace::operator."""
    own = {}
    for kernel, direction in names:
        if kernel not in families:
            try:
                own[kernel] = KernelFamily.model_validate({direction or "forward": [kernel]})
            except ValidationError:
                raise QaError(
                    f"{kernel} is no kernel; expected module:function or namespace::operator"
                ) from None
    return own


def with_readers(readers: Sequence[str], families: Mapping[str, KernelFamily]) -> dict[str, KernelFamily]:
    """Each is KERNEL=module:function. The kernel is an entry point, or one of the matrix's own."""
    changed: dict[str, KernelFamily] = {}
    for text in readers:
        name, _, reader = text.partition("=")
        named = parse(name, families)
        family = families.get(named.kernel) or own_families([named], families)[named.kernel]
        if family is BUILT_IN.get(named.kernel):
            raise QaError(f"--reader {text}: {named.kernel} is built in; expected a kernel of your own")
        fields = family.model_dump(include={"forward", "backward", "distributions"})
        try:
            changed[named.kernel] = KernelFamily.model_validate(fields | {"reader": reader})
        except ValidationError:
            raise QaError(
                f"--reader {text}: expected KERNEL=module:function, as in pkg:attend=readers:mine"
            ) from None
    return changed


def unmet(calls: Calls, expected: Sequence[NamedKernel], forbidden: Sequence[NamedKernel]) -> Iterator[str]:
    for named in expected:
        own = [call for call in calls.counted if named.matches(call)]
        # Only this machine's ranks are seen, so it is they that are checked, and not the whole world.
        silent = calls.ranks - {(call.rank, call.world) for call in own}
        if not own:
            reasons = sorted({reason for call, reason in calls.uncounted if named.matches(call)})
            uncounted = f"; these calls do not count: {'; '.join(reasons)}" if reasons else ""
            yield f"expected {named}, and it was not witnessed{uncounted}"
        elif silent:
            ranks = some(f"rank {number} of {size}" for number, size in silent)
            yield f"expected {named}, and it was not witnessed in {ranks}"
    for named in forbidden:
        if seen := [call for call in calls.ran if named.matches(call)]:
            tests = {call.test for call in seen if call.test}
            yield f"{named} is forbidden, and it ran" + (f" in {some(tests)}" if tests else "")
        elif how := calls.unseen.get(named.kernel):
            yield f"{named} is forbidden, and it {how}"
