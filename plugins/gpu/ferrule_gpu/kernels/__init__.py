"""Triton kernels. They name no vendor beyond `overlap`, and that only behind the flag PDL."""
