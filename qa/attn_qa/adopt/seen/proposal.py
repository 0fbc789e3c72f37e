"""A first matrix with one suite for each run, each in the Python that it ran in."""

import itertools
import re
from collections.abc import Collection, Sequence
from typing import Any

from attn_qa.adopt.notes import Notes, listed
from attn_qa.adopt.proposal import LEVELS, Proposal, without_empty
from attn_qa.adopt.seen import commands, suites
from attn_qa.adopt.seen.reports import Run
from attn_qa.installed import markers_for
from attn_qa.model.kernel import GENERATIONS

_BRING_IT = (
    "The suites run in the Python that your tests ran in, and install nothing. In CI, the architecture's "
    "`runner`, `container` or `setup` must provide it{}. For venvs that attn-qa builds, run "
    "`attn-qa lock --from` with the same reports."
)


def propose(runs: Sequence[Run], notes: Notes) -> Proposal:
    proposal, names = Proposal(python=_environment(runs[0])["python"]), dict[str, str]()
    for run in runs:
        environment, kind = _environment(run), _kind(run)
        key = repr([environment, [(each.name, each.version) for each in run.python.packages]])
        name = names.setdefault(key, _unused(kind, run, proposal.environments))
        proposal.environments[name] = environment
        suite: dict[str, Any] = {"level": LEVELS[run.generation], "environment": name}
        suite |= {"architectures": [_add_architecture(proposal, run)], **commands.repeated(run)}
        suite = without_empty(suite | {"variables": run.seen.variables} | suites.requirements(run))
        title = _unused(f"{LEVELS[run.generation].lower()}_{kind}", run, proposal.suites)
        proposal.suites[title] = suite
        proposal.pass_variables += [each for each in run.seen.withheld if each not in proposal.pass_variables]
        for kernel, family in run.seen.asked.kernels.items():
            proposal.kernels[suites.kernel_name(kernel)] = family.model_dump(
                mode="json", exclude_defaults=True
            )
        _explain(title, suite, run, notes)
    owned = (test for suite in proposal.suites.values() for test in suite.get("tests", ()))
    proposal.test_folders = [test for test in dict.fromkeys(owned) if (runs[0].root / test).is_dir()]
    installed = any(run.project for run in runs)
    notes.needed.append(_BRING_IT.format(", with your project installed from the checkout" * installed))
    return proposal


def _kind(run: Run) -> str:
    return run.generation if run.generation != "none" else "gpu" if run.seen.capabilities else "cpu"


def _unused(name: str, run: Run, taken: Collection[str]) -> str:
    """A second one is named after its report."""
    stem = re.sub(r"[^a-z0-9]+", "_", run.file.stem.lower())[:40]
    numbered = (f"{name}_{stem}_{number}" for number in itertools.count(2))
    return next(each for each in itertools.chain([name, f"{name}_{stem}"], numbered) if each not in taken)


def _environment(run: Run) -> dict[str, Any]:
    python, project = run.python, run.project
    present = {GENERATIONS[name] for name in run.packages.keys() & GENERATIONS.keys()}
    present |= {each.kernel for each in run.seen.kernels if each.kernel in GENERATIONS.values()}
    hub = next(
        (each.hub for each in run.generation_calls if each.kernel == run.generation and each.hub), None
    )
    record = {
        "generation": run.generation,
        "existing": True,
        "executable": run.inside(python.executable) or (None if python.on_path else python.executable),
        "python": markers_for(python.version)["python_version"],
        "alongside": sorted(present - {run.generation}),
        "hub_kernel": hub and {"repository": hub[0], "revision": hub[1]},
        "project": project and ("editable" if project.editable else "wheel"),
    }
    return without_empty(record)


def _add_architecture(proposal: Proposal, run: Run) -> str:
    capability = next(iter(run.seen.capabilities), None)
    name = f"sm{capability.replace('.', '')}" if capability else "cpu"
    proposal.architectures[name] = {"capability": f"=={capability}"} if capability else {}
    return name


def _explain(title: str, suite: dict[str, Any], run: Run, notes: Notes) -> None:
    seen, kernels = run.seen, [run.generation] * (run.generation != "none") + suite.get("witness", [])
    machine = listed(gpu.name for gpu in seen.gpus if gpu.capability in seen.capabilities)
    machine = machine or suite["architectures"][0]
    torch = f" and torch {run.packages['torch'].version}" if "torch" in run.packages else ""
    notes.decided.append(
        f"{title}, from {run.file}: {seen.counts.passed} must pass on {machine}, "
        f"under Python {run.python.version}{torch}. It must call {listed(kernels, 8) or 'no kernel'}."
    )
    if seen.capabilities and (idle := set(run.report.passed_tests) - set(seen.gpu_tests)):
        notes.decided.append(
            f"{title}: {len(idle)} of its tests were not seen to use the GPU: {listed(sorted(idle), 2)}."
        )
    if not seen.pytest_runs:
        notes.unknown.append(
            f"How many tests {title} runs or skips. Outside pytest, a command counts as one."
        )
    if seen.skip_reasons:
        skips = listed((f"{reason!r} ({count})" for reason, count in seen.skip_reasons.items()), 8)
        notes.needed.append(f"{title} may skip what that run did. Check that you mean it to: {skips}.")
    if seen.withheld:
        notes.needed.append(
            f"{title} may read {listed(seen.withheld, 12)}, whose values no report holds. In CI, set them in "
            "the architecture's `variables`, or name them in `ci.secrets`."
        )
    if seen.counts.flaky:
        notes.needed.append(
            f"{title} fails if a test passes only when rerun: {listed(run.report.flaky_tests)}."
        )
    if seen.asked.forbidden:
        notes.needed.append(f"A suite has no --forbid, so {title} allows {listed(seen.asked.forbidden)}.")
    if stray := {each.kernel for each in seen.kernels} & set(GENERATIONS.values()) - set(kernels):
        notes.needed.append(f"{title} does not count {listed(stray)}, which came from no installed package.")
    notes.unknown.append(
        "Whether your tests need more variables than the matrix names, as for a library that reads its own."
    )
