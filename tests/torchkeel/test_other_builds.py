"""torchkeel beside a torch that says it was built for ROCm or XPU, and its warning."""

import json
import re

import pytest

import torchkeel
from processes import copy_package, edit_manifest, output_of, run_python

pytestmark = pytest.mark.lengthy

AS_ROCM = "import torch; torch.version.cuda, torch.version.hip = None, '7.1.0'"
AS_XPU = (
    "import torch; torch.version.cuda = torch.version.hip = None; torch.version.xpu = '20250301'"
)
UNPROVEN = {
    "portable": {"status": "hardware", "on": "a board"},
    "wide": {"status": "stand-in", "on": "an emulator"},
    "wider": {"status": "compiled", "on": ""},
}


@pytest.mark.parametrize(
    ("pretence", "device", "backend"), [(AS_ROCM, "cuda", "rocm"), (AS_XPU, "xpu", "xpu")]
)
def test_a_missing_backend_is_named_for_the_build_of_torch(tmp_path, pretence, device, backend):
    # An empty package hides any that is installed.
    (tmp_path / f"torchkeel_{backend}").mkdir()
    (tmp_path / f"torchkeel_{backend}" / "__init__.py").touch()
    code = f"""
        {pretence}
        import torchkeel

        class OnGpu(torch.Tensor):
            device = torch.device("{device}")

        try:
            torchkeel._core.kernels.refuse("grouped_mm", torch.empty(0).as_subclass(OnGpu))
        except torchkeel.UnsupportedError as error:
            print(error)
    """
    message = output_of(code, path=[tmp_path])
    assert message.startswith(f"grouped_mm can't run on {device}: the {backend} backend is not ")
    assert re.search(rf"( --no-index .* |::)torchkeel-{backend}==?{torchkeel.__version__}", message)


def test_a_path_that_never_ran_on_its_hardware_warns_once_at_first_use(tmp_path):
    edit_manifest(copy_package(tmp_path) / "lib" / "cpu", paths=UNPROVEN)
    code = """
        import json, warnings, torch
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            import torchkeel
            counts = [len(caught)]
            for _ in range(2):
                torchkeel.grouped_mm(torch.ones(2, 3), torch.ones(1, 3, 1), offs=torch.tensor([2]))
                counts.append(len(caught))
        print(json.dumps([counts, str(caught[0].message)]))
    """
    counts, message = json.loads(output_of(code, path=[tmp_path]))
    assert counts == [0, 1, 1]
    assert "hardware: wide (ran on a stand-in: an emulator), wider (only compiled). " in message
    assert "`python -m torchkeel selftest`" in message

    doctor = run_python("-m", "torchkeel", "doctor", path=[tmp_path])
    rows = [line.split(None, 1)[1] for line in doctor.stdout.splitlines() if "  path  " in line]
    assert rows[:3] == [
        "portable: ran on its hardware: a board",
        "wide: ran on a stand-in: an emulator",
        "wider: only compiled",
    ]
