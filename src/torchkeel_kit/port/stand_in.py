"""What a package's setup.py finds in place of torch. It runs as the build's `sitecustomize`.

It answers what build scripts ask of torch, and has setuptools record each extension instead of
compiling it. KEEL_PORT holds its orders as JSON. It can't import the kit.
"""

import importlib.machinery
import json
import operator
import os
import platform
import re
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any


class _Unknown(type):
    """Any other name in torch, for a script that imports its own package. It counts as false."""

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return cls

    def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
        return cls

    def __bool__(cls) -> bool:
        return False


class _Version(str):
    """Compares with text and tuples by its numbers, as torch's does."""

    __slots__ = ()


def _by_numbers(compare: Callable[[Any, Any], bool]) -> Callable[[Any, Any], bool]:
    def numbers(version: object) -> list[int]:
        return [*map(int, re.findall(r"\d+", str(version))), 0, 0][:3]

    return lambda self, other: compare(numbers(self), numbers(other))


class _Torch:
    """Finds and loads each module of torch."""

    def __init__(self, contents: dict[str, dict[str, Any]]) -> None:
        self.contents = contents

    def find_spec(self, name: str, path: object, target: object = None) -> Any:
        if name.partition(".")[0] != "torch":
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: object) -> None:
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        def attribute(name: str) -> Any:
            if f"{module.__name__}.{name}" in self.contents:
                return importlib.import_module(f"{module.__name__}.{name}")
            return getattr(_Unknown("Unknown", (), {}), name)

        vars(module).update(self.contents.get(module.__name__, {}), __getattr__=attribute)


def _install(orders: dict[str, Any]) -> None:
    setuptools: Any = importlib.import_module("setuptools")
    build_ext: Any = importlib.import_module("setuptools.command.build_ext").build_ext
    home = orders["cuda_home"]
    asked: list[bool] = []

    def record(command: Any, extension: Any) -> None:
        target = Path(command.get_ext_fullpath(extension.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        target.touch()
        fields = {name: getattr(extension, name) for name in dir(extension) if name[0] != "_"}
        fields["path"] = target.relative_to(command.build_lib)
        with Path(orders["record"]).open("a") as log:
            more = {"for_this_gpu": bool(asked), "nvcc_flags": orders["nvcc_flags"]}
            print(json.dumps({**fields, **more}, default=str), file=log)

    class BuildExtension(build_ext):  # type: ignore[misc]
        no_python_abi_suffix = use_ninja = False

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments)
            self.__dict__ = {**vars(self), **options}

        @classmethod
        def with_options(cls, **options: Any) -> type:
            return type(cls.__name__, (cls,), options)

        def get_ext_filename(self, name: str) -> str:
            plain = f"{name.replace('.', '/')}.so"
            return plain if self.no_python_abi_suffix else str(super().get_ext_filename(name))

    def extension(cuda: bool) -> Callable[..., Any]:
        def make(name: str, sources: Any, *arguments: Any, **keywords: Any) -> Any:
            known = {k: v for k, v in keywords.items() if not k.startswith("dlink")}
            made = setuptools.Extension(name, [*map(str, sources)], *arguments, **known)
            made.cuda = cuda
            return made

        return make

    def capability(*device: object) -> tuple[int, int]:
        """That of the oldest GPU that is built for."""
        asked.append(True)
        return divmod(int(orders["capability"]), 10)

    def properties(*device: object) -> object:
        return types.SimpleNamespace(major=capability()[0], minor=capability()[1], name="GPU")

    def command_class(distribution: Any, name: str) -> Any:
        # A package's own bdist_wheel downloads a wheel for one torch, or names ours after one.
        if name == "bdist_wheel":
            distribution.cmdclass.pop(name, None)
        return find_command(distribution, name)

    find_command = setuptools.Distribution.get_command_class
    setuptools.Distribution.get_command_class = command_class
    for owner in (build_ext, importlib.import_module("distutils.command.build_ext").build_ext):
        owner.build_extension = record
    for name in ("lt", "le", "gt", "ge"):
        setattr(_Version, f"__{name}__", _by_numbers(getattr(operator, name)))

    def always(value: object) -> Callable[..., object]:
        return lambda *arguments, **keywords: value

    def no_flags(*arguments: object, **keywords: object) -> list[str]:
        return []

    build = f"cu{orders['cuda'].replace('.', '')}" if home else "cpu"
    version = _Version(f"{orders['torch']}+{build}")
    contents: dict[str, dict[str, Any]] = {
        "torch": {
            "__version__": version,
            "__file__": str(Path(__file__).with_name("torch") / "__init__.py"),
            "compiled_with_cxx11_abi": always(True),
        },
        "torch._C": {"_GLIBCXX_USE_CXX11_ABI": True},
        "torch.__config__": dict.fromkeys(
            ("parallel_info", "show"), always("ATen parallel backend: OpenMP")
        ),
        "torch.backends": {},
        "torch.backends.cuda": {"is_built": always(bool(home))},
        "torch.backends.openmp": {"is_available": always(True)},
        "torch.cuda": {
            **dict.fromkeys(("is_available", "_is_compiled"), always(bool(home))),
            "current_device": always(0),
            "device_count": always(int(bool(home))),
            "get_arch_list": always(orders["targets"]),
            "get_device_capability": capability,
            "get_device_properties": properties,
        },
        "torch.utils": {},
        "torch.utils.cpp_extension": {
            **dict.fromkeys(("HIP_HOME", "ROCM_HOME", "SYCL_HOME", "CUDNN_HOME")),
            **dict.fromkeys(("include_paths", "library_paths", "_get_cuda_arch_flags"), no_flags),
            "BuildExtension": BuildExtension,
            "COMMON_NVCC_FLAGS": orders["nvcc_flags"],
            "CUDAExtension": extension(cuda=True),
            "CUDA_HOME": home,
            "CppExtension": extension(cuda=False),
            "IS_LINUX": True,
        },
        "torch.version": {"__version__": version, "cuda": orders["cuda"], "hip": None, "xpu": None},
    }
    sys.meta_path.insert(0, _Torch(contents))
    # Scripts choose their flags by it.
    platform.machine = lambda: str(orders["machine"])


if __name__ == "sitecustomize":
    _install(json.loads(os.environ["KEEL_PORT"]))
