"""A library built from a receipt holds what the receipt says, and explains what it lacks."""

import re
import shutil

import pytest
from elftools.elf.elffile import ELFFile

from processes import copy_package, output_of
from projects import REPOSITORY, cmake

pytestmark = pytest.mark.network


def build(folder, receipt):
    """Leaves a copy of the package in `folder`, with a library of that receipt."""
    # Without optimisation it compiles in a fraction of the time, and nothing is inlined away.
    options = "-DKEEL_BACKEND=cpu", f"-DKEEL_RECEIPT={receipt}", "-DCMAKE_CXX_FLAGS_RELEASE=-O0"
    succeeded, output = cmake(REPOSITORY, folder / "build", *options)
    assert succeeded, output
    built = folder / "build" / "site" / "torchkeel" / "lib" / "cpu" / "libtorchkeel_ops.so"
    shutil.copy(built, copy_package(folder) / "lib" / "cpu")
    return built


def test_a_build_without_masks_or_eight_bits_names_what_needs_them(tmp_path):
    receipt = 'families = ["attention_forward", "grouped_gemm"]\ndtypes = ["fp32"]'
    (tmp_path / "plain.toml").write_text(receipt)
    assert b"BiasTask" not in build(tmp_path, tmp_path / "plain.toml").read_bytes()
    code = """
        import torch, torchkeel

        q, one = torch.ones(1, 30, 1, 8), torch.ones(1)
        print(torch.allclose(torchkeel.attention(q, q, q, seqused_k=one.int()), q))
        for given in {"mask": one.bool()}, {"bias": one}, {"sinks": one}:
            try:
                torchkeel.attention(q, q, q, **given)
            except torchkeel.UnsupportedError as error:
                print(error)
        narrow = q.to(torch.int8)
        for call in (
            lambda: torchkeel.attention(q, narrow, narrow, k_descale=one, v_descale=one),
            lambda: torchkeel.grouped_mm(q[0, 0], narrow[0, :1].mT, offs=one.int(), w_scale=one),
        ):
            try:
                call()
            except torchkeel.UnsupportedError as error:
                print(error)
    """
    works, *refusals, of_cache, of_weights = output_of(code, path=[tmp_path]).splitlines()
    assert works == "True"
    for refusal in of_cache, of_weights:
        assert re.search("the kernel family eight_bits.*the receipt '", refusal)
    for name, refusal in zip(("mask", "bias", "sinks"), refusals, strict=True):
        assert re.search(f"{name} needs the kernel family attention_masks.*the receipt '", refusal)


def test_a_pytorch_build_has_no_batch_prefill_and_says_which_receipt_has(tmp_path):
    built = build(tmp_path, "pytorch")
    with built.open("rb") as file:
        symbols = " ".join(
            s.name for s in ELFFile(file).get_section_by_name(".symtab").iter_symbols()
        )
    # The kernel's last template argument is its Family: 0 is forward, and 1 is batch prefill.
    assert set(re.findall(r"ForwardTaskI\w+?6FamilyE(\d)", symbols)) == {"0"}

    code = """
        import torch, torchkeel
        from torchkeel.flash_attn import *

        q, pages = torch.ones(1, 30, 1, 8), torch.ones(2, 16, 1, 8)
        table, starts = torch.tensor([[1, 0]]), torch.tensor([0, 30])
        print(torch.allclose(flash_attn_with_kvcache(q, pages, pages, block_table=table), q))
        try:
            flash_attn_varlen_func(q[0], pages, pages, starts, starts, 30, 30, block_table=table)
        except torchkeel.UnsupportedError as error:
            print(error)
    """
    decodes, refusal = output_of(code, path=[tmp_path]).splitlines()
    assert decodes == "True"
    assert re.search("attention_prefill.*the receipt 'pytorch'.*the receipt 'full'", refusal)
