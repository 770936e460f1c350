import pytest

import formats
from random_weights import BASES
from timing import checked_tensors


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in BASES if name != "gguf"])
def test_a_sampling_step_of_the_most_rows_in_bfloat16(name):
    x, *_, out = checked_tensors(formats.few_rows_case(name, 64))
    assert out.shape == (len(x), formats.N)
