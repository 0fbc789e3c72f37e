"""Train and generate with one random Llama on attn, flash_attention_3 and sdpa, under the same settings.

Prints each one's median milliseconds, and attn's speed as a multiple of the faster alternative's.
"""

from __future__ import annotations

import argparse
import functools
import json
import random
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.utils.import_utils import is_flash_attn_3_available

import attn
from attn import files
from attn.bench.timing import take_turns

FIGURES = files.Kind(
    "this benchmark's figures", lambda content: content.startswith(b'{\n "version": 1,\n "device":')
)
IMPLEMENTATIONS = ("attn", "sdpa", "flash_attention_3")
PARTS = ("training", "generation", "compiled")
VOCABULARY, ROWS, PROMPTS = 32000, 4, 8
_DISAGREEMENT = 0.1  # in bfloat16, gradients differ by about a hundredth; with a wrong mask, by about one

Batch = dict[str, Any]
Row = tuple[str, dict[str, float | str]]  # each implementation's milliseconds, or why it has none


def build(implementation: str, layers: int, options: argparse.Namespace) -> Any:
    heads = max(options.width // 128, 2)
    sizes = {"hidden_size": options.width, "intermediate_size": options.width * 11 // 4}
    sizes |= {"num_hidden_layers": layers, "num_attention_heads": heads, "vocab_size": VOCABULARY}
    sizes |= {"num_key_value_heads": max(heads // 4, 1), "max_position_embeddings": options.length}
    config = transformers.AutoConfig.for_model("llama", **sizes, pad_token_id=0, eos_token_id=None)
    torch.manual_seed(options.seed)
    with torch.device(options.device):
        dtype = torch.bfloat16 if options.device.type == "cuda" else torch.float32
        return transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation=implementation, dtype=dtype
        )


def training_batch(kind: str, length: int, chance: random.Random, device: torch.device) -> Batch:
    ids = torch.randint(1, VOCABULARY, (ROWS, length))
    batch = {"input_ids": ids, "labels": ids}
    if kind == "padded":
        lengths = [length, *(chance.randint(length // 4, length) for _ in range(ROWS - 1))]
        real = torch.arange(length) < torch.tensor(lengths)[:, None]
        batch |= {"attention_mask": real.long(), "labels": ids.where(real, -100)}
    elif kind == "packed":  # one row, as DataCollatorWithFlattening makes
        ids = ids.view(1, -1)
        parts: list[Tensor] = []
        while sum(len(part) for part in parts) < ids.numel():
            parts.append(torch.arange(min(1 + int(chance.lognormvariate(0, 1) * length / 4), length)))
        positions = torch.cat(parts)[None, : ids.numel()]
        batch = {"input_ids": ids, "position_ids": positions, "labels": ids.where(positions > 0, -100)}
    return {name: x.to(device) for name, x in batch.items()}


def train(model: Any, batches: list[Batch], _: int = 0) -> Tensor:
    for batch in batches:
        model.zero_grad()
        model(**batch, use_cache=False).loss.backward()
    gradient: Tensor = model.model.layers[0].self_attn.v_proj.weight.grad
    return gradient


def training(models: dict[str, Any], options: argparse.Namespace) -> Iterator[Row]:
    chance = random.Random(options.seed)
    lengths = [chance.randint(options.length // 2, options.length) for _ in range(4)]
    for kind in ("dense", "padded", "packed"):
        batches = [training_batch(kind, length, chance, options.device) for length in lengths]
        runs = {name: functools.partial(train, model.train(), batches) for name, model in models.items()}
        gradients = {name: run().float() for name, run in runs.items()}
        error = (gradients["attn"] - gradients["sdpa"]).norm() / gradients["sdpa"].norm()
        if not error < _DISAGREEMENT:
            raise SystemExit(f"{kind}: attn's gradient differs from sdpa's by {error:.0%}")
        yield f"training, {kind}: a step", {**medians(runs, len(batches), options)}


def prompts(options: argparse.Namespace) -> Iterator[tuple[str, Batch]]:
    length, chance = options.length // 4, random.Random(options.seed)
    ids = torch.randint(1, VOCABULARY, (PROMPTS, length), device=options.device)
    pads = torch.tensor([0, *(chance.randint(1, length * 3 // 4) for _ in range(PROMPTS - 1))])
    real = (torch.arange(length) >= pads[:, None]).long().to(options.device)
    for kind, mask in (("unpadded", torch.ones_like(real)), ("left-padded", real)):
        yield kind, {"input_ids": ids, "attention_mask": mask, "max_new_tokens": options.tokens}


def generate(model: Any, prompt: Batch, _: int = 0, **more: Any) -> int:
    """How many tokens it added."""
    if (cache := more.get("past_key_values")) is not None:
        cache.reset()
    return int(model.generate(**prompt, **more, do_sample=False).shape[1] - prompt["input_ids"].shape[1])


def generation(models: dict[str, Any], options: argparse.Namespace) -> Iterator[Row]:
    for kind, prompt in prompts(options):
        runs = {name: functools.partial(generate, model.eval(), prompt) for name, model in models.items()}
        for run in runs.values():
            run()
        yield f"generation, {kind}: a token", {**medians(runs, options.tokens, options)}


def compiled(names: list[str], deadline: float, options: argparse.Namespace) -> Iterator[Row]:
    """One after another: a graph break in one would make the compiler skip the same code in the rest."""
    rows: dict[str, dict[str, float | str]] = {}
    config = transformers.CompileConfig(backend=options.compiler)
    config._compile_all_devices = True  # type: ignore[assignment]
    if options.compiler != "inductor":
        config.mode = None  # type: ignore[assignment]
    for name in names:
        torch.compiler.reset()
        model = build(name, options.compiled_layers, options).eval()
        cache = transformers.StaticCache(model.config, options.length // 4 + options.tokens)
        for kind, prompt in prompts(options):
            row = rows.setdefault(f"compiled generation, {kind}: a token", {})
            run = functools.partial(generate, model, prompt, past_key_values=cache, compile_config=config)
            try:  # the first run compiles, and the second records CUDA graphs
                left = (deadline - time.monotonic() for _ in range(2))
                is_ready = all(seconds > 0 and run(max_time=seconds) == options.tokens for seconds in left)
                row |= medians({name: run}, options.tokens, options) if is_ready else {name: "out of time"}
            except Exception as error:
                if name == "attn":
                    raise
                row[name] = type(error).__name__
    yield from rows.items()


def medians(runs: dict[str, Any], count: int, options: argparse.Namespace) -> dict[str, float]:
    times = take_turns(runs, options.rounds, options.device)
    return {name: statistics.median(each) / 1e3 / count for name, each in times.items()}


def speed(row: dict[str, float | str]) -> float | None:
    others = [time for name, time in row.items() if name != "attn" and isinstance(time, float)]
    return min(others) / row["attn"] if others and isinstance(row["attn"], float) else None


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--device", type=torch.device, default="cuda", help="a CPU only tries the script")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="what to time")
    parser.add_argument("--layers", type=int, default=8, help="of the model")
    parser.add_argument("--compiled-layers", type=int, default=4, help="fewer, as each takes time to compile")
    parser.add_argument("--width", type=int, default=2048, help="of the model")
    parser.add_argument("--length", type=int, default=4096, help="of the longest row; prompts have a quarter")
    parser.add_argument("--tokens", type=int, default=32, help="to generate")
    parser.add_argument("--rounds", type=int, default=3, help="timed, after warming up")
    parser.add_argument("--compiler", default="inductor", help="torch.compile's backend")
    parser.add_argument("--seconds", type=float, default=75, help="after these, nothing more is compiled")
    parser.add_argument("--seed", type=int, default=0, help="of weights and lengths")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    options = parser.parse_args()
    if options.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("no GPU is visible; --device cpu tries the script with small sizes")
    return options


def main() -> None:
    options = arguments()
    if options.json:
        files.check_writable(options.json, FIGURES)
    deadline = time.monotonic() + options.seconds
    attn.integrations.transformers.register()
    has_fa3 = options.device.type == "cuda" and is_flash_attn_3_available()
    names = list(IMPLEMENTATIONS[: 3 if has_fa3 else 2])
    machine = torch.cuda.get_device_name(options.device) if options.device.type == "cuda" else "CPU"
    print(f"{machine}, torch {torch.__version__}, Transformers {transformers.__version__}\n")
    print(f"| ms | {' | '.join(names)} | attn's speed |\n|{' --- |' * (len(names) + 2)}")
    models = {name: build(name, options.layers, options) for name in names}
    parts: dict[str, Callable[[], Iterator[Row]]] = {
        "training": lambda: training(models, options),
        "generation": lambda: generation(models, options),
        "compiled": lambda: compiled(names, deadline, options),
    }
    rows = {}
    for title, row in (result for part in options.parts for result in parts[part]()):
        rows[title] = {"ms": row, "speed": speed(row)}
        cells = (f"{x:.2f}" if isinstance(x, float) else x or "" for x in (*row.values(), speed(row)))
        print(f"| {title} | {' | '.join(cells)} |", flush=True)
        if options.json:
            record = {"version": 1, "device": machine, "settings": vars(options), "rows": rows}
            files.write(options.json, f"{json.dumps(record, indent=1, default=str)}\n".encode(), FIGURES)


if __name__ == "__main__":
    main()
