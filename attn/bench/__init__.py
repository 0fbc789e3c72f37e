"""`attn bench` and `attn tune`. Only `measure` and the modules that it runs import torch."""
