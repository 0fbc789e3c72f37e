"""What an FA2 build or release cannot compute is declined, even where FA2 itself would accept it."""

import dataclasses

import pytest

from attn.backends import BACKENDS
from attn.spec.call import Gpu
from support.cases import BY_NAME

HOPPER = Gpu("test", (9, 0))
FORWARD, SPLIT = "flash_fwd_kernel", "flash_fwd_splitkv_kernel"
BACKWARD = "flash_bwd_dq_dk_dv_loop_seqk_parallel_kernel"
# The template arguments of the kernels that only one feature brings.
INSTANCES = {
    "dropout": [(FORWARD, "10000100"), (BACKWARD, "1000010")],
    "windows": [(FORWARD, "00100100"), (SPLIT, "01001000"), (BACKWARD, "0010010")],
    "softcap": [(FORWARD, "00000110"), (SPLIT, "00001100"), (BACKWARD, "0000011")],
    "head dimension 40 in torch.bfloat16": [(SPLIT, "00000000"), (BACKWARD, "0000000")],
}
# Plain kernels, ALiBi's, and the forward for probabilities: the last two look like uneven head dimensions.
ALWAYS = [(FORWARD, "01000100"), (BACKWARD, "0100010"), (BACKWARD, "0001000"), (FORWARD, "00000000")]


def call(name, **changes):
    return dataclasses.replace(BY_NAME[name], **changes).call("cuda:0", HOPPER)


NEEDING = {
    "dropout": call("full")._replace(dropout_p=0.1),
    "windows": call("window"),
    "softcap": call("softcap"),
    "head dimension 40 in torch.bfloat16": call("full", dims=(40, 40)),
}


def symbols(instances, namespaced=True):
    """As the compiler mangles them, inside the `flash` namespace or, in older releases, outside any."""
    start, end = ("_ZN5flash", "EEvNS_16Flash_fwd_paramsE") if namespaced else ("_Z", "Ev16Flash_fwd_params")
    traits = (
        "23Flash_fwd_kernel_traitsILi64ELi128ELi64ELi4ELb1ELb1EN7cutlass10bfloat16_tE"
        "19Flash_kernel_traitsILi64ELi128ELi64ELi4ES3_EE"
    )
    return "".join(
        f"# {start}{len(kernel)}{kernel}I{traits}{''.join(f'Lb{bit}E' for bit in bits)}{end}\n"
        for kernel, bits in instances
    )


@pytest.mark.parametrize(
    ("case", "lacks"),
    [
        ("causal", None),
        ("window", "windows"),
        ("gqa", "head dimension 128 in torch.bfloat16"),
        ("float16", None),
        ("softcap", None),
    ],
)
def test_fa2_declines_what_its_extension_left_out(site, case, lacks):
    extension = (
        "# _ZN5flash12run_mha_fwd_IN7cutlass10bfloat16_tELi64ELb0EEEv\n"
        "# _ZN5flash12run_mha_fwd_IN7cutlass6half_tELi128ELb1EEEv\n"
        "# This flash attention build does not support local attention.\n"
    )
    site.fa2(files={"flash_attn_2_cuda.py": extension})
    expected = [f"not in this build: {lacks}"] if lacks else []
    assert BACKENDS["fa2"].refusals(call(case)) == expected


@pytest.mark.parametrize("namespaced", [True, False])
@pytest.mark.parametrize("absent", [None, *INSTANCES])
def test_a_feature_with_no_kernel_is_declined_though_no_message_says_so(site, absent, namespaced):
    built = [instance for feature, each in INSTANCES.items() if feature != absent for instance in each]
    site.fa2(files={"flash_attn_2_cuda.py": symbols(ALWAYS + built, namespaced)})
    refusals = [reason for each in NEEDING.values() for reason in BACKENDS["fa2"].refusals(each)]
    assert refusals == ([f"not in this build: {absent}"] if absent else [])
    assert BACKENDS["fa2"].refusals(call("causal")) == []


def test_a_build_with_no_backward_kernel_serves_only_inference(site):
    site.fa2(files={"flash_attn_2_cuda.py": symbols([(FORWARD, "01000100"), (SPLIT, "00000000")])})
    assert BACKENDS["fa2"].refusals(call("causal")) == ["not in this build: backward"]
    assert BACKENDS["fa2"].refusals(call("causal", dims=(40, 40))._replace(needs_grad=False)) == []


def test_alibi_and_pages_are_declined_without_their_kernels(site):
    site.fa2(files={"flash_attn_2_cuda.py": symbols(ALWAYS)})
    paged = call("full")._replace(optional=("used_kv", "block_table"), page_size=256, needs_grad=False)
    assert BACKENDS["fa2"].refusals(call("alibi")) == ["not in this build: ALiBi"]
    assert BACKENDS["fa2"].refusals(paged) == ["not in this build: pages read in place"]


@pytest.mark.parametrize(("version", "trains"), [("2.6.0.post1", False), ("2.6.1", False), ("2.6.2", True)])
def test_softcap_is_declined_where_backward_would_ignore_it(site, version, trains):
    site.fa2("2.6.3", version=version)
    expected = [] if trains else ["before 2.6.2 its backward takes softcap and ignores it"]
    assert BACKENDS["fa2"].refusals(call("softcap")) == expected
    assert BACKENDS["fa2"].refusals(call("softcap")._replace(needs_grad=False)) == []
