import dataclasses

import numpy as np
import pytest

from narrowgauge import Tensor
from narrowgauge.graph.naming import unique_names
from narrowgauge.graph.operator import padding_name

FIELDS = {"index": 0, "tensor_name": "w", "type_name": "INT8", "shape": (2,), "memory_size": 2}


@pytest.mark.parametrize(
    "wrong",
    [
        {"index": "0"},
        {"index": True},
        {"tensor_name": b"w"},
        {"type_name": 9},
        {"shape": "2"},
        {"shape": (2.0,)},
        {"memory_size": 2.0},
        {"buffer_index": "1"},
        {"buffer": [1, 2]},
        {"quantization": 0.5},
    ],
    ids=str,
)
def test_a_wrong_type_is_refused(wrong):
    with pytest.raises(TypeError):
        Tensor(**FIELDS | wrong)


@pytest.mark.parametrize("name", ["index", "buffer"])
def test_a_tensor_is_frozen(name):
    with pytest.raises(dataclasses.FrozenInstanceError):
        setattr(Tensor(**FIELDS), name, None)


def test_the_buffer_is_loaded_only_when_asked_for_and_is_read_only():
    loads = []
    tensor = Tensor(**FIELDS, buffer=lambda: loads.append(1) or np.array([1, 2], np.int8))
    assert tensor.is_constant
    assert tensor.changed(index=1) != tensor
    assert "tensor_name='w'" in repr(tensor)
    assert not loads
    assert tensor.buffer.tolist() == [1, 2]
    assert not tensor.buffer.flags.writeable
    assert Tensor(**FIELDS).buffer is None


def test_names_become_unique_without_taking_another_operators():
    assert unique_names(["a", "a", "", "a_1", None], ["Add"] * 5) == [
        *("a", "a_1_", "Add_2", "a_1", "Add_4")
    ]


@pytest.mark.parametrize(
    ("pads", "size", "stride", "expected"),
    [
        ((0, 0), 8, 1, "VALID"),
        ((1, 1), None, 1, "SAME"),
        ((0, 1), 8, 2, "SAME"),
        ((1, 1), 7, 2, "SAME"),
        ((1, 1), 8, 2, "EXPLICIT"),
        ((1, 1), None, 2, "EXPLICIT"),
    ],
)
def test_explicit_padding_is_called_same_only_where_it_is(pads, size, stride, expected):
    assert padding_name(pads, (size,), (3,), (stride,), (1,)) == expected
