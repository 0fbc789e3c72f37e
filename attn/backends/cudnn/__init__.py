"""cuDNN, through PyTorch and through nvidia-cudnn-frontend."""
