"""Run one model type in each mode, on attn and on eager, and name the outcome."""

import contextlib
import functools
import importlib
import warnings

import torch
import transformers
from transformers import masking_utils

import attn
from attention.integrations.transformers.sweep import inputs, tiny
from attention.integrations.transformers.sweep.overrides import AGAINST_SDPA
from attention.integrations.transformers.sweep.page import NOT_PASSED, OTHER_LAYERS, RIGHT, WRONG

TOLERANCE = 1e-3  # of the largest value: float32's rounding stays far below, and a wrong mask far above
_NO_CALL = "no layer called attn"


def examine(model_type):
    """{"modes": {mode: outcome}}, or {"untried": why} or {"own": message} if nothing was compared."""
    attn.integrations.transformers.register()
    torch.manual_seed(0)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        try:
            result = _examine(model_type)
        except (
            Exception
        ) as error:  # before any attention: a missing library, or a configuration with no default
            result = {"untried": _short(error)}
    own = sorted({str(w.message).split()[0] for w in said if w.category is attn.FallbackWarning})
    if own and result.get("untried") == _NO_CALL:
        return {"own": own}
    return result | ({"own": own} if own else {})


def _examine(model_type):
    home = importlib.import_module(tiny.model_class(model_type).__module__)
    if (
        not hasattr(home, "ALL_ATTENTION_FUNCTIONS")
        and not tiny.model_class(model_type).config_class.sub_configs
    ):
        return {"untried": _NO_CALL} if _is_warned_of(model_type) else {"none": True}
    failures = []
    for config in tiny.configurations(model_type):
        try:
            model = tiny.build(model_type, config)
        except Exception as error:
            failures.append(_short(error))
            continue
        errors = []
        for guess in inputs.guesses(model):
            try:
                with _on(model, "eager"):
                    expected = _train(model, guess)
            except Exception as error:
                errors.append(_short(error))
                continue
            return _compare(model, guess, expected)
        failures += errors[:1] or ["no input fits its signature"]
        if not errors:
            break
    return {"untried": failures[0]}


def _is_warned_of(model_type):
    """Without building it: this is what its constructor asks."""
    kind = tiny.model_class(model_type)
    model = kind.__new__(kind)
    torch.nn.Module.__init__(model)
    return model.get_correct_attn_implementation("attn", True) != "attn"


def _compare(model, given, expected):
    with _on(model, "attn") as calls:
        modes = {"dense": _outcome(lambda: _train(model, given), expected)}
    if modes["dense"] == RIGHT and not calls:
        return {"untried": _NO_CALL}
    if modes["dense"] == RIGHT:
        with _on(model, "attn", spoiled=True):
            if _outcome(lambda: _infer(model, given), expected[:1]) == RIGHT:
                return {"untried": "its output does not show a fault in attention"}
    runs = {}
    names, main = inputs.parameters(model), next(iter(given.values()))
    is_text = "input_ids" in given and given["input_ids"].shape[:2] == inputs.LEFT_PADDED.shape
    if is_text and "attention_mask" in names:
        real = inputs.RIGHT_PADDED.clone()
        if model.can_generate():
            real[-1] = inputs.LEFT_PADDED[-1]
        masks = {"attention_mask": real}
        if model.config.model_type == "diffusion_gemma":  # its decoder's mask covers the prompt too
            masks["decoder_attention_mask"] = torch.cat(
                [real, torch.ones_like(given["decoder_input_ids"])], 1
            )
        runs["padding"] = functools.partial(_train, model, given | masks)
    elif "attention_mask" in names and main.dim() > 1 and main.shape[1] > 1:
        real = torch.arange(main.shape[1]) < main.shape[1] * torch.tensor([[1], [0.7], [0.5]])
        runs["padding"] = functools.partial(_train, model, given | {"attention_mask": real.long()})
    if model.can_generate():
        prompt = {name: x for name, x in given.items() if not name.startswith("decoder")}
        prompt |= {"attention_mask": inputs.LEFT_PADDED} if is_text else {}
        prompt |= {"decoder_start_token_id": 9} if model.config.is_encoder_decoder else {}
        runs["generation"] = functools.partial(_generate, model, prompt, None)
        runs["static cache"] = functools.partial(_generate, model, prompt, "static")
    for mode, run in runs.items():
        modes[mode] = _on_both(model, run)
    with _on(model, "eager"):
        images = list(inputs.with_an_image(model))
    modes["images"] = next(
        filter(None, (_on_both(model, functools.partial(_train, model, x)) for x in images)), None
    )
    if given.keys() == {"input_ids"} and is_text and "position_ids" in names:
        modes["packing"] = _packing(model, given["input_ids"][:1])
    return {"modes": {mode: outcome for mode, outcome in modes.items() if outcome is not None}}


def _on_both(model, run):
    """None if `eager` cannot do it either."""
    try:
        with _on(model, "eager"):
            expected = run()
    except Exception:
        return None
    with _on(model, "attn"):
        return _outcome(run, expected)


def _packing(model, ids):
    """Against each document alone. Only position ids say where they end, and the cache is the default."""
    positions = torch.cat([torch.arange(length) for length in inputs.DOCUMENTS])[None]
    packed = {"input_ids": ids, "position_ids": positions}
    parts = zip(ids.split(inputs.DOCUMENTS, 1), positions.split(inputs.DOCUMENTS, 1), strict=True)
    try:
        with _on(model, "eager"):
            alone = [torch.cat([_infer(model, {"input_ids": x, "position_ids": p})[0] for x, p in parts], 1)]
            together = _infer(model, packed)
    except Exception:
        return None
    with _on(model, "attn") as calls:
        outcome = _outcome(lambda: _infer(model, packed), alone)
        if outcome != WRONG:
            return outcome
        found = _infer(model, packed)
    if not any(calls) and _agree(found, together):
        return NOT_PASSED

    def by_document(mask_function, **request):
        same = masking_utils.packed_sequence_mask_function((positions == 0).cumsum(1))
        request |= {"allow_is_bidirectional_skip": False}
        return masking_utils.eager_mask(mask_function=masking_utils.and_masks(mask_function, same), **request)

    with _on(model, "eager"), _replaced(masking_utils.ALL_MASK_ATTENTION_FUNCTIONS, "eager", by_document):
        return OTHER_LAYERS if _agree(found, _infer(model, packed)) else WRONG


def _outcome(run, expected):
    try:
        found = run()
    except Exception as error:
        is_ours = isinstance(error, NotImplementedError) and str(error).startswith("attn cannot")
        return f"{'refused' if is_ours else 'fails'}: {_short(error)}"
    return RIGHT if _agree(found, expected) else WRONG


def _agree(found, expected):
    return all(
        x.shape == y.shape and (x - y).abs().max() <= TOLERANCE * y.abs().max()
        for x, y in zip(found, expected, strict=True)
    )


def _result(model, given):
    torch.manual_seed(1)
    output = model(**given)
    values = (
        output
        if isinstance(output, dict)
        else dict(enumerate(output if isinstance(output, tuple) else [output]))
    )
    values = {name: x[-1] if isinstance(x, (list, tuple)) and x else x for name, x in values.items()}
    floats = {name: x for name, x in values.items() if isinstance(x, torch.Tensor) and x.is_floating_point()}
    result = floats.get("logits", floats.get("last_hidden_state", next(iter(floats.values()))))
    real = given.get("attention_mask")
    if real is not None and result.dim() > 2 and len(result) == len(real):
        each, rest = divmod(result.shape[1], real.shape[1])  # a step may have several tokens
        result = result if rest else result[real.bool().repeat_interleave(each, 1)]
    return _finite(result)


def _finite(x):
    """Without the logits that a model rules out."""
    if x.isnan().any():
        raise ArithmeticError("the result holds NaN")
    return x.where(x > -1e30, 0)


@torch.no_grad()
def _infer(model, given):
    return [_result(model, given)]


def _train(model, given):
    """The output, and the parameters' gradients."""
    result = _result(model, given)
    if not result.requires_grad:
        return [result]
    weights = [parameter for parameter in model.parameters() if parameter.requires_grad]
    direction = torch.randn(result.shape, generator=torch.Generator().manual_seed(2))
    gradients = torch.autograd.grad(result, weights, direction, materialize_grads=True)
    return [result.detach(), _finite(torch.cat([x.flatten() for x in gradients]))]


def _generate(model, prompt, cache):
    torch.manual_seed(1)
    settings = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "cache_implementation": cache}
    output = model.generate(**prompt, **settings, output_logits=True, return_dict_in_generate=True)
    return [_finite(torch.stack(output.logits))]


@contextlib.contextmanager
def _on(model, implementation, spoiled=False):
    """Yields a list with an entry for each call of attn: whether it was given one position id a token."""
    if implementation == "eager" and model.config.model_type in AGAINST_SDPA:
        implementation = "sdpa"
    attend, calls = transformers.AttentionInterface()["attn"], []

    def counted(*arguments, **keywords):
        calls.append(getattr(keywords.get("position_ids"), "ndim", None) == 2)
        out, weights = attend(*arguments, **keywords)
        return (out.roll(1, 1) - out / 2 if spoiled else out), weights

    configs = {id(x): x for x in (getattr(module, "config", None) for module in model.modules())}.values()
    configs = [x for x in configs if getattr(x, "_attn_implementation", None) == "attn"]
    try:
        for config in configs:
            config._attn_implementation_internal = implementation
        transformers.AttentionInterface.register("attn", counted)
        yield calls
    finally:
        transformers.AttentionInterface.register("attn", attend)
        for config in configs:
            config._attn_implementation_internal = "attn"
    assert implementation == "attn" or not calls, "eager must not call attn"


@contextlib.contextmanager
def _replaced(interface, name, function):
    interface[name] = function
    try:
        yield
    finally:
        del interface[name]


def _short(error):
    if isinstance(error, OSError):
        return "its default configuration is on the Hub"
    return f"{type(error).__name__}: {' '.join(str(error).split())[:150]}"
