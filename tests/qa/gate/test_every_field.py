"""Each field of each record is changed in turn. It needs the label, unless it is listed as harmless here."""

import copy
import functools
import operator
from typing import get_args

import pydantic
import pytest
import yaml

from attn_qa.gate.changes import changes
from attn_qa.gate.losses import losses
from attn_qa.matrix import Matrix, Suite, loads

BASE = yaml.safe_load("""
version: 1
architectures:
  gpu: {capability: ">=8.0"}
  spare: {capability: "==9.0"}
  pool: {runner: {group: one, labels: [a]}}
environments:
  env:
    generation: fa3
    alongside: [fa4]
    external: [{name: flash-attn-3, version: "3.0.0"}]
    vary: {torch: ["2.10.0", "2.11.0"]}
  hub: {generation: fa3, hub_kernel: {repository: a/b, revision: aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa}}
  image: {generation: fa3, existing: true}
  own: {generation: fa3, uv_lock: uv.lock, extras: [gpu]}
levels:
  L3: {when: [label, push]}
  L4: {when: [nightly]}
kernels:
  mine: {forward: ["pkg:fwd"], backward: ["pkg:bwd"]}
ci: {checks: [lint], submodules: true, secrets: {TOKEN: [suite]}}
suites:
  suite:
    level: L3
    environment: [env, hub, own]
    architectures: [gpu]
    tests: [tests/a]
    steps: [{}, {tests: [tests/b]}]
    context_parallel: true
    gpus: 2
    min_passed: 5
    min_calling: 5
    min_calling_forward: 5
    min_calling_backward: 5
    witness: [mine]
    directions: [forward, backward]
    canary: true
    verify: true
    paths: [src/kernels]
  plain: {level: L3, environment: own, architectures: [gpu, pool], tests: [tests/c]}
  search: {level: L3, environment: own, architectures: [gpu], fuzz: 60, allowed_faults: [one]}
  imaged: {level: L3, environment: image, architectures: [gpu], tests: [tests/d]}
""")
PLACES = {
    "Matrix": (),
    "Ci": ("ci",),
    "Architecture": ("architectures", "gpu"),
    "RunnerGroup": ("architectures", "pool", "runner"),
    "Environment": ("environments", "env"),
    "External": ("environments", "env", "external", 0),
    "HubKernel": ("environments", "hub", "hub_kernel"),
    "Level": ("levels", "L3"),
    "Suite": ("suites", "suite"),
    "Step": ("suites", "suite", "steps", 1),
    "KernelFamily": ("kernels", "mine"),
}
# A new value for each field. Where it needs company to be valid, the key names another place.
LOSES = yaml.safe_load("""
Matrix: {test_folders: [tests/a], pass_variables: [ATTN_BACKENDS], concessions: [flaky]}
Ci:
  {run_label: other, coverage_label: other, install: [./other], python: "3.11", checks: [],
   nightly: "17 3 1 1 *", secrets: {}, submodules: false, push_branches: [main], workflow: reusable,
   ignore_paths: [docs]}
Architecture:
  {capability: ">=7.0", runner: other, container: image, container_options: --env A=1, setup: [rm a.py],
   variables: {ATTN_BACKENDS: math}, launcher: [env, A=1], architectures.spare.capability: "==1.0"}
RunnerGroup: {group: other, labels: [b]}
Environment:
  {python: "3.11", variables: {A: "1"}, external: [], exclude: [triton], borrow: [numpy], project: editable,
   project_path: other, hold: [torch], overrides: [triton==3.0], environments.own.alongside: [fa2],
   vary: {torch: ["2.11.0"]}, vary_except: [{torch: "2.10.0"}],
   environments.own.uv_lock: other/uv.lock, environments.own.extras: [], environments.own.members: [part],
   environments.own.dependency_groups: [], environments.own.add: [xformers],
   environments.hub.existing: true, environments.image.executable: /opt/python,
   environments.hub.hub_kernel: null, generation: fa2}
External:
  {name: other, version: "2.9", index: "https://example.invalid", sdist: a.tar.gz,
   wheel: flash_attn_3-3.0.0-py3-none-any.whl,
   build_variables: {FLASH_ATTENTION_DISABLE_BACKWARD: "TRUE"}}
HubKernel: {repository: c/d, revision: bbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbb}
Level: {when: [label]}
Suite:
  {level: L4, environment: [env, own], architectures: [spare], tests: [tests/a/few], steps: [{}],
   context_parallel: false, gpus: 1, variables: {A: "1"}, args: [--fast], min_passed: 4, min_calling: 4,
   allowed_skips: [slow], witness: [], directions: [forward], concessions: [flaky], when: [push],
   canary: false, verify: false, command: ["true"], suites.plain.launches_nothing: true,
   allowed_unverified: [dropout], min_calling_forward: 4, min_calling_backward: 4, paths: [src/kernels/a.py],
   suites.search.fuzz: 30, suites.search.allowed_faults: [one, two], suites.search.witness: [attn]}
Step: {tests: [tests/b/few], variables: {A: "1"}, args: [--fast], environment: env, command: ["true"]}
KernelFamily: {forward: ["pkg:fwd", "os:getcwd"], backward: ["os:getcwd"], distributions: [a], arguments: fa2,
  reader: "tests.readers:mine"}
""")
HARMLESS = yaml.safe_load("""
Ci: {nightly: "0 5 * * *", checks: [types, lint], push_branches: [main, master, next]}
Environment: {groups: [[torch, triton]], alongside: [], vary: {torch: ["2.11.0", "2.10.0", "2.9.0"]}}
External: {version: "3.1.0", requires: [einops]}
Level: {generations: [fa3], fa4_with_cp: true, when: [push, pull_request]}
Suite: {timeout: 60, shards: 3, min_calling: 6, gpus: 4, witness: [mine, cudnn], architectures: [spare, gpu],
  paths: [src], suites.search.fuzz: 120, suites.search.allowed_faults: []}
""")
# These hold the records above, or have one possible value.
SECTIONS = {"version", "architectures", "environments", "levels", "suites", "kernels", "ci"}


def records(annotation=Matrix):
    if isinstance(annotation, type) and issubclass(annotation, pydantic.BaseModel):
        yield annotation
        inner = [field.annotation for field in annotation.model_fields.values()]
    else:
        inner = get_args(annotation)
    for each in inner:
        yield from records(each)


def cases(table):
    return [
        pytest.param(record, key, value, id=f"{record}.{key}")
        for record, values in table.items()
        for key, value in values.items()
    ]


def losses_after(record, key, value):
    head = copy.deepcopy(BASE)
    *place, name = key.split(".")
    target = functools.reduce(operator.getitem, place or PLACES[record], head)
    target[name] = value
    if value is None:
        del target[name]
    if name == "generation":  # A suite has one.
        head["environments"] = {each: {"generation": value} for each in head["environments"]}
        return [loss for loss in losses(*map(load, (BASE, head))) if "generation" in loss]
    return losses(load(BASE), load(head))


def load(data):
    return loads(yaml.safe_dump(data))


def test_no_field_is_left_untried():
    for record in records():
        name = record.__name__
        tried = {key.rpartition(".")[2] for table in (LOSES, HARMLESS) for key in table.get(name, ())}
        fields = {field for field, about in record.model_fields.items() if not about.exclude}
        assert fields - tried == (SECTIONS if record is Matrix else set()), f"add a value for each to {name}"


@pytest.mark.parametrize(("record", "key", "value"), cases(LOSES))
def test_a_change_needs_the_label(record, key, value):
    assert losses_after(record, key, value)


@pytest.mark.parametrize(("record", "key", "value"), cases(HARMLESS))
def test_a_change_that_loses_nothing_needs_none(record, key, value):
    assert losses_after(record, key, value) == []


def test_a_field_that_is_added_later_is_guarded():
    later = pydantic.create_model("Later", __base__=Suite, sample=(float, 1.0))
    old = later(level="L0", environment="env", architectures=["cpu"])
    new = old.model_copy(update={"sample": 0.1})
    assert list(changes("suite: ", old, new)) == ["suite: sample changes from 1.0 to 0.1"]


def test_what_no_suite_of_the_base_used_may_change():
    head = copy.deepcopy(BASE)
    del head["architectures"]["spare"], head["levels"]["L4"]
    head["environments"]["new"] = {"generation": "none"}
    head["suites"]["new"] = BASE["suites"]["plain"] | {"environment": "new", "concessions": ["flaky"]}
    head["ci"]["secrets"]["TOKEN"].append("new")
    assert losses(load(BASE), load(head)) == []


@pytest.mark.parametrize(("pythons", "lost"), [(["3.11", "3.12"], False), (["3.11", "3.13"], True)])
def test_a_new_axis_must_keep_the_version_that_was_tested(pythons, lost):
    vary = {"python": pythons, **BASE["environments"]["env"]["vary"]}
    assert bool(losses_after("Environment", "vary", vary)) == lost
