"""What PyTorch alone can run: its fused kernels, and plain products."""
