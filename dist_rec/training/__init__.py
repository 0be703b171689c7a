"""The one training loop. It knows `torch.distributed`, not Ray."""
