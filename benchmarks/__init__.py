"""Speed and memory of voxloss beside its peers. Run `python -m benchmarks --help`."""
