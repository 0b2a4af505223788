"""Large sparse circuits beside other simulators. Run them from the repository root: `python -m benchmarks.circuits`."""
