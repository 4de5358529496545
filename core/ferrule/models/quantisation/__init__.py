"""Quantised checkpoints, and quantising while loading."""
