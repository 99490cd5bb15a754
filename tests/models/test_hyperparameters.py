from pathlib import Path

import numpy as np
import pytest

from vkbackend.errors import Error
from vkbackend.models.hyperparameters import Hyperparameters


def numbers(key, value):
    return Hyperparameters(Path("model.gguf"), {"general.architecture": "llama", f"llama.{key}": value})


def test_nested_arrays_are_refused_by_name():
    with pytest.raises(Error, match=r"llama\.logit_scale = \[\[0, 1\]\]"):
        numbers("logit_scale", [np.arange(2)]).require_all_honoured(64)


@pytest.mark.parametrize("value", [0, -1.0, 1e-320, 1e300, float("nan"), float("inf"), True, "1"])
def test_a_number_must_be_positive_and_fit_a_float32(value):
    with pytest.raises(Error, match=r"--override-kv llama\.rope\.freq_base=float:"):
        numbers("rope.freq_base", value).number("rope.freq_base")
