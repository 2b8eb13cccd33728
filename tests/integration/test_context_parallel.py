"""torch's context_parallel gives each rank a part of the sequence, and redirects only its SDPA."""

import pytest
import torch
import torch.distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.experimental import context_parallel
from torch.testing._internal.distributed.fake_pg import FakeStore

from torchkeel import UnsupportedError
from torchkeel.flash_attn import flash_attn_func, flash_attn_with_kvcache

each_function = pytest.mark.parametrize("function", [flash_attn_func, flash_attn_with_kvcache])


@pytest.fixture
def mesh():
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    yield init_device_mesh("cpu", (2,))
    torch.distributed.destroy_process_group()


@each_function
@pytest.mark.parametrize("compiles", [False, True])
def test_attention_over_a_shard_alone_is_refused(mesh, function, compiles):
    torch.compiler.reset()
    run = torch.compile(lambda x: function(x, x, x), backend="aot_eager", disable=not compiles)
    x = torch.randn(1, 8, 1, 8)
    expected = run(x)
    with context_parallel(mesh, buffers=[x], buffer_seq_dims=[1]):
        assert x.shape[1] == 4
        with pytest.raises(UnsupportedError, match="inside context_parallel"):
            run(x)
    assert torch.equal(run(x), expected)


def test_a_dtensor_is_whole_or_refused(mesh):
    x = distribute_tensor(torch.randn(1, 8, 1, 8), mesh, [Shard(1)])
    assert flash_attn_func(x, x, x).to_local().shape == x.shape
    with pytest.raises(UnsupportedError, match="found a DTensor"):
        flash_attn_with_kvcache(x, x, x)
