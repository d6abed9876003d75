"""The GPU, its driver and its host. Knows nothing of SGLang."""
