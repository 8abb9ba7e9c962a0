"""Speed and memory, against peers in the same run. Run `python -m benchmarks --help`."""
