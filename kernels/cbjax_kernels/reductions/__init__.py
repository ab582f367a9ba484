"""Reductions along the last axis: norms, sums and maxima."""
