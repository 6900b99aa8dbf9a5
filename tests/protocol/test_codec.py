import numpy as np

from shuffled.protocol import registry as m
from shuffled.protocol.codec import pack, unpack
from shuffled.protocol.common import Name


def test_messages_compare_and_hash_by_kind_and_value():
    request = m.AwaitName(Name("ns", "w"), 3, wait_s=1.0)
    assert {request: "found"}[unpack(m.AwaitName, pack(request))] == "found"
    assert request != m.AwaitName(Name("ns", "w"), 4, wait_s=1.0)
    assert m.Release(b"id") != m.FindGaps(b"id")
    assert repr(request.name) == "Name(namespace='ns', name='w')"


def test_a_subclass_of_str_travels_as_its_text():
    assert unpack(Name, pack(Name("ns", np.str_("w")))) == Name("ns", "w")
