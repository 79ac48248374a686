"""One folder an op: `api.py` checks a call, and `xla.py` and `cuda.py` serve it."""
