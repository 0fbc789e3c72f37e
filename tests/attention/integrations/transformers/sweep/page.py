"""Write docs/reference/transformers-models.md from results.json.

In tests/: python -m attention.integrations.transformers.sweep.page [--run]
"""

import argparse
import json
from pathlib import Path

RESULTS = Path(__file__).with_name("results.json")
PAGE = Path(__file__).parents[5] / "docs/reference/transformers-models.md"
RIGHT, WRONG = "right", "wrong"
# Two ways in which packed documents still meet, as they do under Transformers' own implementations.
OTHER_LAYERS, NOT_PASSED = "other layers mix them", "not passed to attention"
MODES = {
    "dense": "The output, and the gradient of every parameter.",
    "padding": "The same, at the real tokens of rows with padding.",
    "packing": "The output of three documents in a row, marked by position ids, against each alone.",
    "generation": "The logits of three steps, after left-padded prompts.",
    "static cache": "The same with a static cache.",
    "images": "The output and gradients for text around one image.",
}


def faults(result):
    return {k: v for k, v in result.get("modes", {}).items() if v not in (RIGHT, OTHER_LAYERS, NOT_PASSED)}


def render(recorded):
    results = recorded["models"]
    compared = {name: result["modes"] for name, result in results.items() if "modes" in result}
    faulty = {name: faults(results[name]) for name in compared if faults(results[name])}
    untried = [name for name, result in results.items() if "untried" in result]
    right = len(compared) - len(faulty)
    wrong = sum(WRONG in modes.values() for modes in compared.values())

    def packing(outcome):
        return _names(name for name, modes in compared.items() if modes.get("packing") == outcome)

    counts = (f"| {k} | {v} | {sum(k in x for x in compared.values())} |" for k, v in MODES.items())
    failures = [
        f"| `{name}` | {mode} | {why} |" for name, modes in faulty.items() for mode, why in modes.items()
    ]
    header = ["| Type | Mode | Outcome |", "| --- | --- | --- |"]
    return (
        RESULTS.with_name("page.template")
        .read_text()
        .format(
            version=recorded["transformers"],
            compared=len(compared),
            right=right,
            share=right / len(compared),
            wrong=wrong,
            untried=len(untried),
            modes="\n".join(counts),
            not_passed=packing(NOT_PASSED),
            other_layers=packing(OTHER_LAYERS),
            failures="\n".join([*header, *failures]) if failures else "None.",
            own=_names(name for name, result in results.items() if "own" in result),
        )
    )


def _names(names):
    return ", ".join(f"`{name}`" for name in names)


def save(results, version):
    rows = ",\n".join(f"{json.dumps(name)}: {json.dumps(results[name])}" for name in sorted(results))
    RESULTS.write_text(f'{{"version": 1, "transformers": "{version}", "models": {{\n{rows}\n}}}}\n')


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", nargs="*", metavar="TYPE", help="first compare these types again, or all")
    types = parser.parse_args().run
    if types is not None:
        import transformers

        from attention.integrations.transformers.sweep import compare, tiny

        kept = json.loads(RESULTS.read_text())["models"] if types else {}
        save(
            kept | {name: compare.examine(name) for name in types or tiny.MODEL_TYPES},
            transformers.__version__,
        )
    PAGE.write_text(render(json.loads(RESULTS.read_text())))


if __name__ == "__main__":
    main()
