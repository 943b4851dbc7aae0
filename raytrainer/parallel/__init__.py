"""How parameters and gradients lie over the workers."""
