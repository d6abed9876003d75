"""Turns the fixes on in a process, carries them to its descendants and records the outcome."""
