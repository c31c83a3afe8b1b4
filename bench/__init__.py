"""Benchmarks, each run as `python -m bench.NAME`. docs/performance.md has their figures."""
