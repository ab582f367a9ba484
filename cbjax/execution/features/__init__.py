"""The runner's optional features, a file each. `feature.py` has their interface."""
