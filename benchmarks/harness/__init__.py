"""What a family of benchmarks needs to list its rows."""

from benchmarks.harness.data import normal, packed_offsets, packed_segment_ids, random_parameters, rates
from benchmarks.harness.row import Row, case_name, implementations, with_training

__all__ = [
    "Row",
    "case_name",
    "implementations",
    "normal",
    "packed_offsets",
    "packed_segment_ids",
    "random_parameters",
    "rates",
    "with_training",
]
