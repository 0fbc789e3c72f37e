"""The device and backends that a suite tests, as matrix.yaml sets them."""

import os

import torch

DEVICE = torch.device(os.environ.get("ATTN_TEST_DEVICE", "cpu"))
BACKENDS = os.environ.get("ATTN_TEST_BACKENDS", "sdpa,math").split(",")

# Eight workers, or eight ranks as threads, verify answers on the CPU. Each must not spin on every core.
if DEVICE.type == "cuda":
    torch.set_num_threads(1)
