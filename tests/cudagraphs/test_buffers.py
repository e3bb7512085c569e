import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from lightning_fastpath.cudagraphs.buffers import static_copies, weak_ref_tensor

VIEWS = {
    "dense": (lambda x: x.mT, True),
    "small gaps": (lambda x: x[:, 1:], True),
    "large gaps": (lambda x: x[:, :1], False),
    "expanded": (lambda x: x[:1].expand(4, -1), False),
    "windows": (lambda x: x[0].unfold(0, 3, 1), False),
    "conjugate": (lambda x: x.conj(), True),
    "negated": (lambda x: x.conj().imag, True),
    "scalar": (lambda x: x[1, 1], True),
    "empty": (lambda x: x[:0], True),
}


@pytest.mark.parametrize("kind", VIEWS)
def test_a_buffer_has_the_values_of_any_view(kind):
    view, keeps_strides = VIEWS[kind]
    tensor = view(torch.randn(4, 6, dtype=torch.complex64))
    (copy,) = static_copies([tensor])
    assert torch.equal(copy, tensor) and (copy.stride() == tensor.stride()) == keeps_strides
    assert torch.equal(weak_ref_tensor(tensor), tensor)


def test_a_disowned_tensor_does_not_hold_its_memory():
    tensor = torch.zeros(8)
    alias, storage = weak_ref_tensor(tensor), StorageWeakRef(tensor.untyped_storage())
    assert alias.data_ptr() == tensor.data_ptr()
    del tensor
    assert storage.expired()
