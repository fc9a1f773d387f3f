"""duly beside its peers. Run one benchmark as `python -m benchmarks.<name>`, or all with `make bench`."""
