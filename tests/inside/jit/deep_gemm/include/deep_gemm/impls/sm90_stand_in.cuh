// Marks the stand-in as a build for NVIDIA GPUs.
