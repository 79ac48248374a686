"""Times the ops on a GPU. Each module here that defines `rows()` is a family; `python -m benchmarks -h` says more."""
