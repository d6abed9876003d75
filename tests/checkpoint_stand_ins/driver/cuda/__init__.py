"""Hides NVIDIA's package of this name."""
