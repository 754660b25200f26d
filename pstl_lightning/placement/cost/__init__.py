"""The proxy cost and its kernels."""
