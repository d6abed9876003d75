"""Holds the stand-in for the driver API."""
