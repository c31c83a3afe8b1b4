"""Runs one job in a process of its own, because the release's packages have today's names."""

import sys
from importlib import import_module

import msgspec

from bench.gpu.job import Job


def main() -> None:
    job = msgspec.json.decode(sys.argv[1], type=Job)
    if job.release is not None:
        sys.path.insert(0, job.release)
    name = "continuous_batching" if job.system == "transformers" else "runners"
    figures = import_module(f"bench.gpu.{name}").measure(job)
    print(msgspec.json.encode(figures).decode())


if __name__ == "__main__":
    main()
