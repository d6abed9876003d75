"""Decides, from source files alone, which fixes an SGLang install needs."""
