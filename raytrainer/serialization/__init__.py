"""Read and write tensors and nested state without pickle."""
