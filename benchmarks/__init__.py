"""Measures stock SGLang and sglfix side by side. docs/measurements.md has the results."""
