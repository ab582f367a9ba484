"""Measurements that `cbjax bench` does not make. Run one as `python -m benchmarks.NAME`."""
