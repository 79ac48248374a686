"""`Sampling`'s checks and seeds."""

import numpy as np
import pytest

from jax_ssm.serving import Sampling
from jax_ssm.serving._sampling import device_settings, has_penalty


@pytest.mark.parametrize(
    ("error", "name", "values"),
    [
        (ValueError, "max_new_tokens", [-1]),
        (TypeError, "max_new_tokens", [1.5, True, "3"]),
        (ValueError, "temperature", [-1, np.nan, np.inf, 10**400]),
        (TypeError, "temperature", [None, "hot"]),
        (ValueError, "top_k", [0, -1]),
        (ValueError, "top_p", [0, 1.1, np.nan]),
        (ValueError, "min_p", [-0.1, 2]),
        (ValueError, "repetition_penalty", [0, np.inf]),
        (ValueError, "presence_penalty", [2.5]),
        (ValueError, "frequency_penalty", [-3, np.nan]),
        (ValueError, "seed", [2**64, -(2**63) - 1]),
        (ValueError, "eos_id", [-1, [2, -1]]),
        (TypeError, "eos_id", ["</s>", [[1]], 1.0]),
        (ValueError, "stop", ["", ["a", ""]]),
        (TypeError, "stop", [5, [5], None, b"a"]),
        (ValueError, "logprobs", [-1, 21]),
        (TypeError, "logprobs", [True]),
        (TypeError, "prompt_logprobs", [3]),
    ],
)
def test_an_error_names_the_argument(error, name, values):
    for value in values:
        with pytest.raises(error, match=f"^Sampling: {name} "):
            Sampling(**{name: value})


def test_equal_settings_compare_and_hash_alike():
    plain = Sampling(top_k=3, temperature=0.5, eos_id=(2,), stop=("end",))
    assert {plain} == {Sampling(top_k=np.int64(3), temperature=np.float32(0.5), eos_id=np.array([2]), stop="end")}
    assert plain == Sampling(top_k=3, temperature=0.5, eos_id=2, stop=["end"])
    assert (Sampling().eos_id, Sampling(eos_id=[]).eos_id) == (None, ())


def test_what_changes_nothing_costs_nothing():
    assert not device_settings(Sampling(top_p=1, min_p=0, seed=3)).any()
    assert not has_penalty(Sampling())
    assert all(has_penalty(Sampling(**{f"{name}_penalty": 0.5})) for name in ("repetition", "presence", "frequency"))


def test_seeds():
    def row(seed, index=0):
        return device_settings(Sampling(temperature=1, seed=seed), index).tobytes()

    assert row(7, 2) == row(7, 2)
    rows = [row(None), row(None), row(0), row(1), row(0, 1), row(1, 1), row(2**32), row(-1)]
    assert len(set(rows)) == len(rows)
