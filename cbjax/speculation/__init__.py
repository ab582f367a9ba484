"""Speculation on the host: the drafters, and the choice of how much each sample drafts."""
