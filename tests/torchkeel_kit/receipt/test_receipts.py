"""Our receipts and a distributor's own: what they select, and how a faulty one is reported."""

import io
import shutil

import pytest

from projects import REPOSITORY
from torchkeel_kit.cli import main
from torchkeel_kit.errors import InputError
from torchkeel_kit.receipt import catalogue, generate, model, selection

KERNELS = catalogue.of_project(REPOSITORY)
BACKENDS = ["cpu", "cuda", "rocm", "xpu"]
SHIPPED = ["ci", "full", "inference", "pytorch"]


def units(name, backend, kernels=KERNELS, architecture="x86_64"):
    return selection.units(kernels, model.load(str(name), kernels), backend, architecture)


def names(receipt):
    return {unit.name for backend in BACKENDS for unit in units(receipt, backend)}


def keel(capsys, *words):
    status = main(["receipt", *map(str, words), "--project", str(REPOSITORY)])
    out, err = capsys.readouterr()
    return status, [" ".join(line.split()) for line in (out + err).splitlines()]


@pytest.fixture
def own(tmp_path):
    def write(text, name="mine", encoding="utf-8"):
        path = tmp_path / f"{name}.toml"
        path.write_bytes(text.encode(encoding))
        return path

    return write


def test_list(capsys):
    status, lines = keel(capsys, "list")
    assert (status, [line.split()[0] for line in lines]) == (0, SHIPPED)


def test_show_says_what_is_selected_and_how_many_units(capsys):
    status, lines = keel(capsys, "show", "pytorch")
    assert status == 0
    assert {"extends full", "left out attention_prefill", "head-sizes 64, 128, 256, 576"} <= set(
        lines
    )
    assert {f"cuda units {len(units('pytorch', 'cuda'))}", "6 attention_forward_sm90"} <= set(lines)


@pytest.mark.parametrize(
    ("receipt", "left_out"),
    [
        ("pytorch", ("attention_prefill",)),
        ("inference", ("_backward_", "attention_statistics", "attention_bias_sm")),
    ],
)
def test_a_receipt_leaves_out_one_family_and_no_more(receipt, left_out):
    assert names(receipt) == {
        name for name in names("full") if not any(part in name for part in left_out)
    }
    assert names(receipt) < names("full")


def test_ci_compiles_every_kernel():
    every = {*names("ci"), *(unit.name for unit in units("ci", "cpu", architecture="aarch64"))}
    assert {name.partition(".")[0] for name in every} == {k.name for k in KERNELS.kernels}
    assert len(names("ci")) < len(names("full"))


def test_a_distributor_extends_a_receipt(own):
    own('schema = 1\nextends = "inference"\nhead-sizes = [128]\n', "base")
    mine = own(
        'schema = 1\nextends = "base.toml"\ndtypes = ["fp16"]\n[gpu-targets]\ncuda = ["sm_86"]'
    )
    cuda = units(mine, "cuda")
    assert {unit.flags for unit in cuda} == {("-gencode=arch=compute_86,code=sm_86",)}
    assert {unit.name for unit in cuda if unit.kernel.needs} == {
        "grouped_sm80.fp16",
        "grouped_scaled_sm80",
        "attention_decode_bytes_sm80.128",
        "attention_forward_sm75.128",
        *(f"attention_{kind}_sm80.fp16.128" for kind in ("forward", "prefill", "decode", "masks")),
    }
    assert "grouped_gpu.fp64" in {unit.name for unit in cuda}  # what the rest falls back to


def test_adding_a_receipt_changes_no_other(tmp_path):
    shutil.copytree(KERNELS.receipts, tmp_path / "recipes" / "receipts")
    shutil.copytree(KERNELS.path.parent, tmp_path / "csrc")

    def generated():
        kernels = catalogue.of_project(tmp_path)
        for name in SHIPPED:
            for backend in BACKENDS:
                chosen = units(name, backend, kernels)
                yield generate.dispatch_table(kernels, model.load(name, kernels), chosen)
                yield [(unit.name, unit.flags, generate.source(unit)) for unit in chosen]

    before = [*generated()]
    added = 'schema = 1\nextends = "pytorch"\nfamilies = ["attention_prefill"]\ndtypes = ["fp16"]'
    (tmp_path / "recipes" / "receipts" / "added.toml").write_text(added)
    assert "added" in model.shipped(catalogue.of_project(tmp_path))
    assert [*generated()] == before


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_bom_crlf_and_letter_case_just_work(own, encoding):
    text = 'schema = 1\nextends = "pytorch"\ndtypes = ["bf16"]\n[gpu-targets]\ncuda = ["sm_90a"]\n'
    typed = text.replace("\n", "\r\n").replace("pytorch", "PyTorch").replace("bf16", "BF16")
    typed = typed.replace("sm_90a", "SM_90A")
    assert names(own(typed, "typed", encoding)) == names(own(text))


@pytest.mark.parametrize(
    ("text", "line", "advice"),
    [
        ("head_sizes = [64]", 3, "Did you mean 'head-sizes'"),
        ('dtypes = [\n"fp16",\n"bfl16",\n]', 5, "Did you mean 'bf16'"),
        ('families = ["attention_foward"]', 3, "Did you mean 'attention_forward'"),
        ('extends = "pytroch"', 3, "Did you mean 'pytorch'"),
        ('[gpu-targets]\ncdua = ["sm_80"]', 4, "Did you mean 'cuda'"),
        ('[gpu-targets]\ncuda = ["sm80"]', 4, "Did you mean 'sm_80'"),
        ("[gpu-targets]\ncuda = []", 4, "Name at least one target"),
        ("head-sizes = [96]", 3, "64, 128, 256"),
        ('dtypes = "bf16"', 3, "a list"),
        ("head-sizes = [\n64,\n1.5,\n]", 5, "a whole number or a string in quotes, found 1.5"),
        ("extends = 3", 3, "expected a string in quotes, found 3"),
        ('extends = "mine.toml"', 3, "extend each other"),
    ],
)
def test_a_fault_gets_its_file_its_line_and_advice(own, capsys, text, line, advice):
    path = own(f"# ours\nschema = 1\n{text}\n")
    status, (message,) = keel(capsys, "show", path)
    assert status == 2
    assert f"{path}:{line}:" in message
    assert advice in message


def test_a_description_that_the_terminal_cannot_encode_is_escaped(own, monkeypatch):
    out = io.TextIOWrapper(io.BytesIO(), "ascii")
    monkeypatch.setattr("sys.stdout", out)
    path = own('description = "Zo\u00eb"')
    assert main(["receipt", "show", str(path), "--project", str(REPOSITORY)]) == 0
    assert rb"Zo\xeb" in out.buffer.getvalue()


def test_a_newer_format_is_refused(own, capsys):
    status, (message,) = keel(capsys, "show", own("schema = 2"))
    assert (status, "torchkeel-kit" in message) == (2, True)


KERNEL = """
[kernels.{name}]
family = "softmax"
backend = {backend}
header = "softmax.h"
instantiate = ""
"""
OF_FAMILIES = KERNEL.format(name="k", backend='"cpu"').replace('"softmax"', "{}")


@pytest.mark.parametrize(("chosen", "count"), [('"a"', 0), ('"b"', 0), ('"a", "b"', 1)])
def test_a_kernel_of_several_families_needs_them_all(own, chosen, count):
    top = 'families = ["a", "b"]' + OF_FAMILIES.format('["a", "b"]')
    assert (
        len(units(own(f"families = [{chosen}]"), "cpu", catalogue.load(own(top, "kernels"))))
        == count
    )


def test_a_catalogue_gathers_its_files_and_a_kernel_may_serve_two_backends(own):
    own(KERNEL.format(name="portable", backend='["cuda", "rocm"]'), "gpu")
    own(KERNEL.format(name="tuned", backend='"rocm"') + 'needs = "cdna2"', "rocm")
    top = 'families = ["softmax"]\ninclude = ["*.toml"]'
    kernels = catalogue.load(own(top + KERNEL.format(name="plain", backend='"cpu"'), "kernels"))
    receipt = own('[gpu-targets]\ncuda = ["sm_80"]\nrocm = ["gfx908", "gfx942", "gfx1100"]')
    found = {b: {u.name: u.flags for u in units(receipt, b, kernels)} for b in BACKENDS}
    assert found == {
        "cpu": {"plain": ()},
        "cuda": {"portable": ("-gencode=arch=compute_80,code=sm_80",)},
        "rocm": {
            "portable": tuple(f"--offload-arch=gfx{n}" for n in (908, 942, 1100)),
            "tuned": ("--offload-arch=gfx942",),
        },
        "xpu": {},
    }


@pytest.mark.parametrize(
    ("part", "advice"),
    [
        (None, "kernels.toml:2: include: no file matches 'part.toml'"),
        ('families = ["other"]', "part.toml:1: families: unknown key"),
        (KERNEL.format(name="plain", backend='"cpu"'), "part.toml:2: kernels.plain: another file"),
        (KERNEL.format(name="other", backend='"cdua"'), "part.toml:4: .* Did you mean 'cuda'"),
        (KERNEL.format(name="k", backend='"cpu"') + 'needs = "avx"', "part.toml:7: .* mean 'avx2'"),
        ('[kernels.k]\nfamily = "softmax"', "kernels.k.backend: missing"),
        (OF_FAMILIES.format("[]"), "part.toml:3: kernels.k.family: empty"),
        (OF_FAMILIES.format('["softmax", "sofmax"]'), "part.toml:3: .* Did you mean 'softmax'"),
        (KERNEL.format(name="other", backend="[]"), "part.toml:4: kernels.other.backend: empty"),
    ],
)
def test_a_fault_in_an_included_file_is_located(own, part, advice):
    if part:
        own(part, "part")
    top = 'families = ["softmax"]\ninclude = ["part.toml"]'
    with pytest.raises(InputError, match=advice):
        catalogue.load(own(top + KERNEL.format(name="plain", backend='"cpu"'), "kernels"))


@pytest.mark.parametrize(
    ("path", "advice"),
    [
        ('{ status = "standin", on = "a CPU" }', "Did you mean 'stand-in'"),
        ('{ status = "hardware" }', "paths.rocm.ck.on: a path that has run says what on"),
        ('{ status = "compiled", on = "MI300X" }', "paths.rocm.ck.on: "),
    ],
)
def test_a_path_says_what_it_ran_on(own, path, advice):
    with pytest.raises(InputError, match=advice):
        catalogue.load(own(f"[paths.rocm]\nck = {path}", "kernels"))
