"""Judge one FlashAttention generation: by its metadata, by importing it, and on a GPU by running it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from attn.doctor import probe
from attn.doctor.files import is_library
from attn.doctor.probing import Distribution, Failure, Inventory, Prober
from attn.doctor.repairs import Repairs
from attn.doctor.report import Component, Finding, Gpu
from attn.doctor.rules import fa4_rules

_EXTENSIONS = ("'flash_attn_2_cuda'", "'flash_attn_3_cuda'", "'flash_attn_3._C'", "'flashattn_hopper_cuda'")


def stack_findings(inventory: Inventory, repairs: Repairs) -> Iterator[Finding]:
    versions = inventory.versions
    if problem := fa4_rules.problem(versions):
        yield Finding(kind="incompatible-versions", message=problem, repair=repairs.tested_stack())
    parts = {name: version for name, version in versions.items() if name.startswith(fa4_rules.DSL)}
    if len(set(parts.values())) > 1:
        found = ", ".join(f"{name} {version}" for name, version in parts.items())
        message = f"the CUTLASS DSL's parts come from different releases: {found}"
        yield Finding(kind="mixed-dsl", message=message, repair=repairs.tested_stack())


def judge(
    generation: str,
    item: Distribution,
    known: Sequence[Finding],
    prober: Prober,
    repairs: Repairs,
    gpus: Sequence[Gpu],
) -> tuple[Component, list[Finding]]:
    """`known` are the findings about its files and versions, which would explain a failure."""

    def broken(cause: str, *findings: Finding) -> tuple[Component, list[Finding]]:
        return Component(state="broken", version=item.version, cause=cause), list(findings)

    answer = prober.ask("imports", generation)
    if isinstance(answer, Failure):
        finding = _failed_import(generation, item, answer, repairs)
        # A missing extension is no effect of other damage, unless that damage is its deletion.
        separate = finding.kind == "no-extension" and generation != "fa4" and not _lost_extension(item)
        return broken(answer.cause) if known and not separate else broken(answer.cause, finding)
    if refused := [finding for finding in known if finding.kind in ("incompatible-versions", "mixed-dsl")]:
        return broken(refused[0].message)
    if generation == "fa4" and (loser := _overwritten(known, repairs.inventory)):
        whose = "its own" if loser == item else f"those of {loser}"
        return broken(f"another distribution's files stand in place of {whose}")

    launched = False
    if gpus and gpus[0].capability[0] in probe.GPU_MAJORS[generation]:
        launch = prober.ask("launches", generation)
        if isinstance(launch, Failure):
            message = f"{item} imports, and fails its first call on {gpus[0].name}: {launch.cause}"
            repair = _replacement(generation, item, repairs)
            return broken(launch.cause, Finding(kind="launch-failed", message=message, repair=repair))
        launched = launch["launched"]
    # FA4 loads much of its stack only when it compiles, so an import says little.
    if generation == "fa4" and not launched and (damage := next(filter(_is_to_code, known), None)):
        return broken(damage.message)
    findings = []
    if answer["declined"]:
        message = f"{item} works, but attn will not call it: {answer['declined']}"
        findings.append(Finding(kind="declined-by-attn", severity="warning", message=message))
    return Component(state="usable", version=item.version, launched=launched), findings


def _overwritten(known: Sequence[Finding], inventory: Inventory) -> Distribution | None:
    """A part of FA4's stack that has lost a file to another owner."""
    shared = {file for finding in known if finding.kind == "shared-files" for file in finding.files}
    losers = (item for item in reversed(inventory.audited) if shared.intersection(item.changed))
    return next((item for item in losers if item.in_fa4_stack), None)


def _is_to_code(finding: Finding) -> bool:
    is_damage = finding.kind in ("missing-files", "changed-files") and finding.severity == "error"
    return is_damage and any(file.endswith(".py") or is_library(file) for file in finding.files)


def _failed_import(generation: str, item: Distribution, failure: Failure, repairs: Repairs) -> Finding:
    cause, repair = failure.cause, _replacement(generation, item, repairs)
    not_found = cause.startswith("ModuleNotFoundError")
    if failure.how != "error":
        kind, message = f"import-{failure.how}", f"importing {item} ends in a {failure.how}"
    elif not_found and cause.endswith(_EXTENSIONS):
        kind, message = "no-extension", f"{item} has its Python files and no compiled extension"
    elif "undefined symbol" in cause:
        torch = repairs.inventory.distributions.get("torch", "this torch")
        kind, message = "wrong-build", f"{item} was not built for {torch}"
    elif not_found and generation != "fa4" and "'flash" not in cause:
        kind, message, repair = "import-error", f"{item} lacks a dependency", repairs.complete(item)
    else:
        kind, message = "import-error", f"{item} does not import"
    return Finding(kind=kind, message=f"{message}: {cause}", repair=repair)


def _replacement(generation: str, item: Distribution, repairs: Repairs) -> list[str]:
    # FA4 is Python alone: with its own files intact, the fault lies in what it depends on.
    return repairs.tested_stack() if generation == "fa4" else repairs.replace(item)


def _lost_extension(item: Distribution) -> bool:
    return any(file.endswith(".so") for file in item.missing)
