import inspect


def test_fa4_imports_and_offers_its_call():
    from flash_attn.cute.interface import flash_attn_func

    assert "causal" in inspect.signature(flash_attn_func).parameters
