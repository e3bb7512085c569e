"""The user's own optimizer, on fused kernels."""
