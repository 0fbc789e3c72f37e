"""The device and backends that a suite tests, as matrix.yaml sets them."""

import os

import torch

DEVICE = torch.device(os.environ.get("ATTN_TEST_DEVICE", "cpu"))
BACKENDS = os.environ.get("ATTN_TEST_BACKENDS", "sdpa,math").split(",")
