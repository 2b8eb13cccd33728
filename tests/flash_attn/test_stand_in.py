"""The stand-in for flash-attn as it is installed, and real packages that import it."""

from pathlib import Path

import pytest

from others import installed
from processes import output_of, run_python

pytestmark = pytest.mark.network

HERE = Path(__file__).parent
DEPENDANTS = (
    *("ring-flash-attn==0.1.8", "yunchang==0.6.4", "esm==3.5.1", "diffusers==0.43.0"),
    *("einops", "importlib-metadata", "zipp", "requests"),
)


def test_it_is_found_by_name_and_says_what_it_is(site):
    code = f"""
        import importlib.metadata as metadata, site
        site.addsitedir({str(site)!r})
        import flash_attn, flash_attn_interface, torchkeel
        assert flash_attn.flash_attn_func is torchkeel.flash_attn.flash_attn_func
        assert "torchkeel" in metadata.metadata("flash-attn")["Summary"]
        print(metadata.version("flash-attn"), metadata.requires("torchkeel-flash-attn"))
    """
    assert output_of(code).startswith("2.8.3+torchkeel ['torchkeel==")


def test_a_real_one_keeps_its_files_and_comes_first(site, tmp_path):
    assert all(path.name.startswith((".", "torchkeel_")) for path in site.iterdir())
    (tmp_path / "flash_attn").mkdir()
    (tmp_path / "flash_attn/__init__.py").write_text("__version__ = 'real'")
    (tmp_path / "torchkeel_flash_attn").symlink_to(site / "torchkeel_flash_attn")
    (tmp_path / "a.pth").write_text((site / "torchkeel_flash_attn.pth").read_text())
    code = f"import site; site.addsitedir({str(tmp_path)!r}); import flash_attn"
    assert output_of(f"{code}; print(flash_attn.__version__)") == "real"


@pytest.mark.parametrize("cases", ["own_cases.py", "dependants_cases.py"])
def test_in_use(site, cases):
    path = [site / "torchkeel_flash_attn", *([installed(*DEPENDANTS)] if "depend" in cases else [])]
    done = run_python("-m", "pytest", "-q", "-p", "no:cacheprovider", HERE / cases, path=path)
    assert done.returncode == 0, done.stdout[-8000:]
