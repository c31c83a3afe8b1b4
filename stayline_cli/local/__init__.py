"""A whole stack on this machine, for `dev`, `demo`, the tests and the benchmarks."""
