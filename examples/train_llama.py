"""Train a small random Llama for some steps, each at a length of its own: a job to record.

attn-qa run --record calls.json -- python examples/train_llama.py
"""

import random

import torch
import transformers

on_gpu = torch.cuda.is_available()
device, dtype = ("cuda", torch.bfloat16) if on_gpu else ("cpu", torch.float32)
heads, dim, batch, longest = (16, 128, 4, 4096) if on_gpu else (4, 32, 1, 96)
sizes = {"hidden_size": heads * dim, "intermediate_size": 2 * heads * dim, "vocab_size": 1024}
sizes |= {"num_hidden_layers": 4, "num_attention_heads": heads, "num_key_value_heads": heads // 2}
config = transformers.AutoConfig.for_model("llama", max_position_embeddings=longest, **sizes)
model = transformers.AutoModelForCausalLM.from_config(config).to(device, dtype)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
lengths = random.Random(0)
for _ in range(30):
    tokens = torch.randint(1024, (batch, lengths.randrange(longest // 4, longest)), device=device)
    model(tokens, labels=tokens, use_cache=False).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
