"""Kernel families: what to watch in order to know that one ran. A matrix can add its own."""

from typing import TYPE_CHECKING, Literal, Self

from pydantic import Field, model_validator

from attn_qa.model import fields as f
from attn_qa.model.record import Named
from attn_qa.witness.families import FAMILIES

if TYPE_CHECKING:
    FamilyName = str
else:
    FamilyName = Literal[*(name for name, family in FAMILIES.items() if family.watched)]


class KernelFamily(Named):
    """The entry points of one kernel, by direction."""

    forward: f.Distinct[f.EntryPoint] = Field(
        default=(), description='Functions or Triton kernels ("pkg._C:fwd"), or torch operators ("pkg::fwd").'
    )
    backward: f.Distinct[f.EntryPoint] = Field(default=(), description="The same for the backward pass.")
    distributions: f.Distinct[f.Package] = Field(
        default=(), description="If given, a call counts only when one of these installed its module."
    )
    arguments: FamilyName | None = Field(
        default=None, description="Whose arguments its entry points take, so that answers can be verified."
    )
    reader: f.Function | None = Field(
        default=None, description='Or a function that says what a call meant, such as "tests.readers:mine".'
    )

    @model_validator(mode="after")
    def _has_an_entry_point(self) -> Self:
        if not self.forward and not self.backward:
            raise ValueError("expected an entry point under `forward` or `backward`")
        if self.arguments and self.reader:
            raise ValueError("expected `arguments` or `reader`, and not both")
        return self


LIBRARIES = [(name, library) for name, family in FAMILIES.items() for library in family.libraries]
"""Each with the name of its family."""


def _kernels(*, watched: bool) -> dict[str, KernelFamily]:
    """Several libraries can count as one kernel."""
    kernels: dict[str, KernelFamily] = {}
    for family, library in LIBRARIES:
        if FAMILIES[family].watched == watched:
            known = kernels.get(library.kernel) or KernelFamily.model_construct(name=library.kernel)
            fields = ("forward", "backward", "distributions")
            joined = {field: getattr(known, field) + getattr(library, field) for field in fields}
            kernels[library.kernel] = known.model_copy(update=joined)
    return dict(sorted(kernels.items()))


BUILT_IN = _kernels(watched=True)
UNWATCHABLE = _kernels(watched=False)
ONLY_IF_NAMED = frozenset(library.kernel for _, library in LIBRARIES if library.only_if_named)
GENERATIONS = {
    package: family.generation
    for family in FAMILIES.values()
    if family.generation and family.generation != "none"
    for package in family.libraries[0].distributions
}
"""The FlashAttention generation of each distribution."""
PYTORCH_ONLY = frozenset(name for name, kernel in BUILT_IN.items() if set(kernel.distributions) == {"torch"})
"""Tests use these as references, on any device. A suite is held to one only if it names it."""
RESERVED = frozenset(GENERATIONS.values()).union(library.kernel for library in FAMILIES["aten"].libraries)
"""A matrix's own kernel takes the place of any other built-in one of its name."""
