"""The jobs of witness_overhead.py. Each loads what it can without attention, and returns its step."""

import time
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

Step = Callable[[], Tensor]
VOCABULARY, WIDTH, HEAD_DIM = 50304, 768, 64


class Block(nn.Module):
    attends = False

    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.merge = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, -1, HEAD_DIM)).permute(2, 0, 3, 1, 4)
        mixed = scaled_dot_product_attention(q, k, v, is_causal=True) if self.attends else q + k + v
        x = x + self.merge(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)  # type: ignore[no-any-return]


def _repeatably() -> None:
    """Or two bare runs would differ in their losses too."""
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.manual_seed(0)


def gpt2(options: Namespace) -> Step:
    """124M parameters, on batches of 16 x 1,024 tokens, with PyTorch's flash kernel."""
    _repeatably()
    batch, length, layers = (max(1, size // options.shrink) for size in (16, 1024, 12))
    with torch.device(options.device):
        words, places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(length, WIDTH)
        body = nn.Sequential(*(Block() for _ in range(layers)), nn.LayerNorm(WIDTH))
    for embedding in (words, places):
        nn.init.normal_(embedding.weight, std=0.02)
    optimizer = torch.optim.AdamW(nn.ModuleList([words, places, body]).parameters(), 3e-4, fused=True)

    def step() -> Tensor:
        first = torch.randint(VOCABULARY, (batch, 1), device=options.device)
        text = (first + torch.arange(length + 1, device=options.device)) % 1000  # counting can be learnt
        with torch.autocast(options.device, torch.bfloat16), sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            hidden = body(words(text[:, :-1]) + places.weight).flatten(0, 1)
            # In parts, so that three such jobs fit into 80 GB.
            parts = zip(hidden.chunk(4), text[:, 1:].flatten().chunk(4), strict=True)
            loss = torch.stack([cross_entropy(x @ words.weight.T, labels) for x, labels in parts]).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    step().item()
    Block.attends = True
    return step


def _long_tensors(options: Namespace, length: int) -> list[Tensor]:
    shapes = [(1, length // options.shrink, heads, 128) for heads in (32, 8, 8, 32)]
    tensors = (torch.randn(shape, dtype=torch.bfloat16, device=options.device) for shape in shapes)
    return [x.transpose(1, 2).requires_grad_() for x in tensors]


def long(options: Namespace) -> Step:
    """Attention alone over 65,536 tokens, with 32 and 8 heads of 128, on the kernel that PyTorch chooses."""
    torch.manual_seed(0)
    q, k, v, dout = _long_tensors(options, 65536)
    (q[0, 0, :64] @ k[0, 0, :64].T).sum().item()  # Any model has loaded cuBLAS.

    def step() -> Tensor:
        out = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        torch.autograd.grad(out, (q, k, v), dout)
        return out.detach()[0, -1, -1].sum()

    return step


def first_check(options: Namespace) -> Step:
    """The seconds that the first call of `long` takes in each direction, and the peak of memory."""

    def timed(length: int) -> Tensor:
        q, k, v, dout = _long_tensors(options, length)
        q.sum().item()
        began = time.perf_counter()
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # cuDNN would spend the first call on its plan.
            out = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        out[0, 0, 0, 0].item()
        between = time.perf_counter()
        torch.autograd.grad(out, (q, k, v), dout)[0][0, 0, 0, 0].item()
        peak = torch.cuda.max_memory_allocated() if q.is_cuda else 0
        return torch.tensor([between - began, time.perf_counter() - between, peak / 2**20])

    timed(16384)  # This loads the kernels, and the checks' own.
    return lambda: timed(65536)


def generate(options: Namespace) -> Step:
    """300 new tokens from a Llama of 16 layers and 1B parameters. The GPU waits for the host."""
    import transformers

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=32000,
        hidden_size=2048 // options.shrink,
        intermediate_size=8192 // options.shrink,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
    )
    with torch.device(options.device):
        model: Any = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        prompt = torch.randint(32000, (1, 64))

    def step(tokens: int = 300 // options.shrink) -> Tensor:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # cuDNN would build a plan for each length.
            text = model.generate(prompt, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False)
        return text.sum()  # type: ignore[no-any-return]

    model.set_attn_implementation("eager")
    step(8)
    model.set_attn_implementation("sdpa")
    return step


def finetune(options: Namespace) -> Step:
    """A pretrained model learns this project's manual. It has sink tokens and offset values."""
    import transformers

    torch.manual_seed(0)
    if options.variant == "plain":  # The others run on the kernel that PyTorch chooses.
        _repeatably()
    dropout, dtype = 0.1 * (options.variant == "dropout"), torch.bfloat16
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        options.model, dtype=torch.float32, attention_dropout=dropout
    )
    model.to(options.device).train()
    pages = sorted((Path(__file__).parents[1] / "docs").rglob("*.md"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    text = tokenizer(
        "".join(page.read_text() for page in pages), return_tensors="pt", verbose=False
    ).input_ids[0]
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5, fused=True)
    if options.variant == "float16":
        dtype = torch.float16
    # It starts too high, so that the first steps overflow.
    scaler = torch.GradScaler(options.device, init_scale=2.0**24, enabled=dtype == torch.float16)
    batch, length = 4, 512 // options.shrink

    def step() -> Tensor:
        starts = torch.randint(len(text) - length, (batch, 1))
        tokens, mask = text[starts + torch.arange(length)].to(options.device), None
        labels = tokens
        if options.variant == "padded":
            mask = (torch.arange(length) < torch.randint(length // 2, length, (batch, 1))).to(options.device)
            labels = tokens.masked_fill(~mask, -100)
        with torch.autocast(options.device, dtype):
            loss: Tensor = model(tokens, attention_mask=mask, labels=labels, use_cache=False).loss
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return loss.detach()

    return step
