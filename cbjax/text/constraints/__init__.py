"""Structured output: which tokens a JSON schema, a regex or a list of choices allows next.

llguidance is imported on first use, so a checkout runs everything else where it is not installed.
"""
