import copy
import pickle
from types import SimpleNamespace

import pytest

from fastload.torch_utils.proxy import AttributeProxy, LoaderProxy, WriteThroughProxy


class ReadProxy(AttributeProxy):
    def __init__(self, target):
        self.__wrapped__ = target


class WriteProxy(WriteThroughProxy):
    def __init__(self, target):
        vars(self)["__wrapped__"] = target


@pytest.mark.parametrize(
    ("proxy_class", "forwards_private_reads", "expected_target_size"),
    [(ReadProxy, True, 1), (WriteProxy, True, 2), (LoaderProxy, False, 2)],
)
def test_forwarded_reads_and_writes(proxy_class, forwards_private_reads, expected_target_size):
    proxy = proxy_class(target := SimpleNamespace(size=1, _private=0, __special__=0))
    assert (proxy.size, hasattr(proxy, "__special__")) == (1, False)
    assert hasattr(proxy, "_private") == forwards_private_reads
    proxy.size = 2
    assert (proxy.size, target.size) == (2, expected_target_size)


@pytest.mark.parametrize("proxy_class", [ReadProxy, WriteProxy, LoaderProxy])
def test_copying_and_pickling_do_not_recurse(proxy_class):
    proxy = proxy_class(SimpleNamespace(size=1))
    for duplicate in (copy.deepcopy(proxy), pickle.loads(pickle.dumps(proxy))):
        assert (type(duplicate), duplicate.size) == (proxy_class, 1)


def test_a_proxy_with_slots_can_forward_special_names():
    class FunctionProxy(AttributeProxy):
        __slots__ = ("__wrapped__",)
        _proxy_local_prefixes = ()

    proxy = FunctionProxy()
    assert not hasattr(proxy, "__name__")
    proxy.__wrapped__ = len
    assert proxy.__name__ == "len"
