"""BatchNorm over the global batch: when it applies, the ranks' protocol, and the arithmetic."""
