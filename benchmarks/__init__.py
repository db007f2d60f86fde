"""Side-by-side benchmarks. Run them from the project root as `python -m benchmarks.run`."""
