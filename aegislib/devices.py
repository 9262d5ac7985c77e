"""Where the work runs when the caller's tensors do not say."""

import torch


def best_device() -> torch.device:
    """The current CUDA device if there is one. An empty CUDA_VISIBLE_DEVICES keeps everything on the CPU."""
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
