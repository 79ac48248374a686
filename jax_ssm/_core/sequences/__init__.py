"""The sequence options of the recurrent ops: `options.py` checks them, and `xla.py` and `cuda.py` serve them."""
