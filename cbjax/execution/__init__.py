"""Runs scheduled chunks on the device."""
