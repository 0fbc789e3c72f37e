"""One whole examination, from probes to a report."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

from attn.doctor import files, generations, probe
from attn.doctor.probing import Failure, Inventory, Prober
from attn.doctor.repairs import Repairs
from attn.doctor.report import GENERATIONS, Component, Finding, Gpu, Report
from attn.doctor.rules import fa4_rules
from attn.masking import masked


def examine(prober: Prober, required: list[str]) -> Report:
    inventory, driver, answer = prober.inventory(), prober.driver(), prober.ask("torch_facts")
    torch = _torch(answer, inventory)
    facts = {} if isinstance(answer, Failure) else answer
    gpus = [Gpu.model_validate(gpu) for gpu in facts.get("gpus", ())]
    repairs = Repairs(prober.python, inventory, facts.get("cuda"))

    about_packages = [
        *files.shared_files(inventory, repairs, required),
        *files.overwritten_dsl(inventory, repairs),
        *files.damaged_files(inventory, repairs),
        *(([fa4_rules.FA4], finding) for finding in generations.stack_findings(inventory, repairs)),
    ]
    import_findings: list[tuple[list[str], Finding]] = []
    components = {}
    for generation, names in GENERATIONS.items():
        item = next(
            (inventory.distributions[name] for name in names if name in inventory.distributions), None
        )
        if item is None:
            components[generation] = Component(state="absent")
        elif torch.state != "usable":
            cause = f"torch is {torch.state}"
            components[generation] = Component(state="broken", version=item.version, cause=cause)
        else:
            needs = probe.FA4_STACK if generation == "fa4" else ()
            known = [
                finding
                for subjects, finding in about_packages
                if any(name == item.name or name.startswith(needs) for name in subjects)
            ]
            components[generation], more = generations.judge(generation, item, known, prober, repairs, gpus)
            import_findings += [([item.name], finding) for finding in more]
    findings = [
        *_machine_findings(driver, torch, facts, repairs),
        *_with_repairs_that_agree(about_packages + import_findings, inventory, required),
        *files.shadowed_utils(prober, inventory, repairs),
    ]
    report = Report(
        python=prober.python,
        python_version=inventory.python_version,
        driver=None if isinstance(driver, Failure) else driver,
        gpus=gpus,
        cuda=facts.get("cuda"),
        torch=torch,
        generations=components,
        packages=inventory.versions,
        findings=findings,
        required=required,
    )
    return Report.model_validate(masked(report.model_dump(exclude=set(Report.model_computed_fields))))


def _with_repairs_that_agree(
    about_packages: list[tuple[list[str], Finding]], inventory: Inventory, required: list[str]
) -> Iterator[Finding]:
    """To reinstall a package that the repair of a clash removes would bring the clash back."""
    clashes = files.clashes(inventory, required)
    removed = {name for shared, kept in clashes for name in shared.owners if name != kept.name}
    for subjects, finding in about_packages:
        if finding.repair and removed.issuperset(subjects):
            message = f"{finding.message}. The repair of the shared files removes {', '.join(subjects)}"
            yield finding.model_copy(update={"message": message, "repair": []})
        else:
            yield finding


def _torch(answer: dict[str, Any] | Failure, inventory: Inventory) -> Component:
    if not isinstance(answer, Failure):
        return Component(state="usable", version=answer["version"])
    installed = inventory.distributions.get("torch")
    if installed is None and answer.cause == "ModuleNotFoundError: No module named 'torch'":
        return Component(state="absent")
    return Component(state="broken", version=installed.version if installed else None, cause=answer.cause)


def _machine_findings(
    driver: str | Failure | None, torch: Component, facts: dict[str, Any], repairs: Repairs
) -> Iterator[Finding]:
    if isinstance(driver, Failure):
        # Images are built, and often examined, on machines that have the program and no GPU.
        yield Finding(kind="driver", severity="warning", message=f"nvidia-smi failed: {driver.cause}")
    if torch.state == "absent":
        yield Finding(kind="torch", message="torch is not installed", repair=repairs.torch())
    elif torch.state == "broken":
        yield Finding(kind="torch", message=f"torch does not import: {torch.cause}", repair=repairs.torch())
    elif isinstance(driver, str) and not facts["gpus"]:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        if facts["cuda"] is None:
            message = f"this machine has driver {driver}, and torch {torch.version} was built without CUDA"
            yield Finding(kind="torch-without-cuda", message=message, repair=repairs.torch())
        elif visible is not None and "driver" not in (facts["cuda_error"] or ""):
            message = f"CUDA_VISIBLE_DEVICES={visible!r} hides every GPU"
            yield Finding(
                kind="hidden-gpu", severity="warning", message=message, repair=["unset CUDA_VISIBLE_DEVICES"]
            )
        else:
            message = (
                f"torch {torch.version} needs a driver for CUDA {facts['cuda']}, and cannot use {driver}"
            )
            yield Finding(kind="driver", message=f"{message}: {facts['cuda_error']}")
