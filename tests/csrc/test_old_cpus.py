"""The installed library on emulated CPUs that lack AVX-512 or AVX2. Needs qemu-x86_64."""

import pytest

from processes import output_of

# torch's own dispatch and libraries are not under test, so the results are checked in Python.
CODE = """
    import torch, torchkeel
    print(torch.ops.torchkeel._path(torch.empty(0)))
    offs = torch.tensor([30, 50])
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        x, w = torch.ones(50, 37, dtype=dtype), torch.ones(2, 37, 37, dtype=dtype)
        for weights in (w, w.mT):
            assert torchkeel.grouped_mm(x, weights, offs=offs).tolist() == [[37] * 37] * 50
        assert torchkeel.grouped_mm(x.T, x, offs=offs)[:, 0, 0].tolist() == [30, 20]
"""


@pytest.mark.parametrize(("model", "path"), [("Nehalem", "portable"), ("Haswell", "avx2")])
def test_an_old_cpu_takes_its_own_path(model, path):
    assert output_of(CODE, prefix=["qemu-x86_64", "-cpu", model], TORCHKEEL_CPU="amx") == path
