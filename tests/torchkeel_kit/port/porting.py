"""Writes small packages, and runs `keel port` on them."""

import subprocess
import sys
import textwrap
from pathlib import Path

SAMPLE = Path(__file__).with_name("sample")

SETUP = """
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension, CUDAExtension
{before}
setup(name="tiny", version="0.3", ext_modules=[{extension}],
      cmdclass={{"build_ext": BuildExtension}}, {more})
"""
MODULE = """
#include <pybind11/pybind11.h>
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("one", [] { return 1; }); }
"""


def package(folder, files=None, extension='CppExtension("tiny", ["a.cpp"])', before="", more=""):
    texts = {"setup.py": SETUP.format(before=before, extension=extension, more=more)}
    for name, text in (texts | ({"a.cpp": MODULE} if files is None else files)).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text).lstrip("\n"))
    return folder


def port(*arguments, status=0, **options):
    command = [sys.executable, "-m", "torchkeel_kit", "port", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == status, done.stdout + done.stderr[-6000:]
    return done
