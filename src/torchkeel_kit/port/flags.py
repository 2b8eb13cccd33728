"""The commands that compile an extension: torch's usual flags, then the package's own."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from .setup_script import Extension
from .toolchain import OLDEST_PYTHON, OLDEST_TORCH, Toolchain

# These would tie the wheel to the machine that built it, or only slow the build.
_DROPPED = re.compile(
    r"-m(arch|tune|cpu)=native|-Werror.*|--ptxas-options=-v|-D_GLIBCXX_USE_CXX11_ABI=.*|-DPy_LIMITED_API=.*"
)
_WITH_A_VALUE = {
    "-gencode",
    "--generate-code",
    "-arch",
    "--gpu-architecture",
    "-code",
    "--gpu-code",
    "--threads",
    "-t",
    "-ccbin",
    "--compiler-bindir",
    "-std",
    "--std",
}
_OF_GPUS = re.compile(r"-(gencode|arch|code)=|--(generate-code|gpu-architecture|gpu-code)=")
_OURS_TO_CHOOSE = re.compile(
    r"(--threads|-t|-ccbin|--compiler-bindir)=|--?std=(c|gnu)\+\+(0x|11|14)"
)


def _joined(flags: Iterable[str]) -> Iterator[str]:
    """With each option that we look at and its value in one word."""
    words = (
        word
        for flag in flags
        for word in (
            flag.split() if flag.split()[:1] and flag.split()[0] in _WITH_A_VALUE else [flag]
        )
    )
    for word in words:
        yield f"{word}={next(words, '')}" if word in _WITH_A_VALUE else word


def common(tools: Toolchain, cuda: bool) -> list[str]:
    """What the support library is compiled with too."""
    major, minor = map(int, OLDEST_TORCH.split("."))
    folders = [*tools.includes, *(tools.cuda_includes if cuda else ())]
    return [
        "-w",
        f"-DTORCH_TARGET_VERSION=0x{major:02x}{minor:02x}000000000000",
        "-DPy_LIMITED_API=0x{:02x}{:02x}0000".format(*OLDEST_PYTHON),
        *(f"-I{folder}" for folder in folders),
    ]


def host(tools: Toolchain) -> list[str]:
    """gcc's own. A folder of the kit or its cache is no part of what is built."""
    folders = [*tools.includes, tools.compilers.prefix, Path(__file__).parent]
    hidden = (f"-ffile-prefix-map={folder}=keel" for folder in folders)
    return [
        "-fPIC",
        "-ffunction-sections",
        "-fdata-sections",
        "-fstack-protector-strong",
        "-g1",
        *hidden,
    ]


def _own(extension: Extension, language: str, top: Path) -> list[str]:
    given = extension.extra_compile_args
    flags = [
        *(f"-I{folder}" for folder in extension.include_dirs if "pybind11" not in folder),
        *(
            f"-D{name}" if value is None else f"-D{name}={value}"
            for name, value, *_ in ([*m, None] for m in extension.define_macros)
        ),
        *(f"-U{name}" for name in extension.undef_macros),
        *_joined(given.get(language, []) if isinstance(given, dict) else given),
    ]
    kept = (f for f in flags if f and not _DROPPED.fullmatch(f) and not _OURS_TO_CHOOSE.match(f))
    return [flag.replace(str(top), ".") for flag in kept]


def _for_gpus(own: Sequence[str], extension: Extension, tools: Toolchain) -> list[str]:
    """The package's own choice stands, unless that was of the building machine's GPU."""
    named = [*filter(_OF_GPUS.match, own)]
    if tools.forced_targets or extension.for_this_gpu or "native" in " ".join(named):
        named = []
    return named or list(tools.backend.flags("", tools.targets, tools.architecture) or ())


def command(
    extension: Extension, source: str, tools: Toolchain, top: Path, check: bool
) -> list[str]:
    """Without its output. With `check`, it looks for errors and makes no code."""
    is_cuda = source.endswith(".cu")
    own = _own(extension, "nvcc" if is_cuda else "cxx", top)
    name = extension.name.rpartition(".")[2]
    ours = [*common(tools, extension.needs_cuda), f"-DTORCH_EXTENSION_NAME={name}"]
    ours.append("-DTORCH_API_INCLUDE_EXTENSION_H")
    if source.endswith(".c"):
        own = [flag for flag in own if "++" not in flag]
    elif not any(re.match("--?std=", flag) for flag in own):
        own.append("-std=c++17")
    if not is_cuda:
        # Python's own flags, which setuptools passes on.
        usual = ["-O3", "-DNDEBUG", "-fwrapv", *(["-O0", "-fsyntax-only"] if check else [])]
        compiler = tools.program("gcc" if source.endswith(".c") else "g++")
        return [compiler, *usual, *host(tools), *own, *ours, "-c", source]
    gpus = _for_gpus(own, extension, tools)
    place = re.sub(r"\W", "_", f"{extension.name}_{source}")
    return [
        *(tools.compilers.variables["CUDACXX"], "-ccbin", tools.program("g++")),
        *extension.nvcc_flags,
        *(f'-Xcompiler="{flag}"' for flag in host(tools)),
        # nvcc would name private kernels after the file's path and its own process.
        *(f"-frandom-seed={place}", f"-Xcudafe=--orig_src_path_name={place}"),
        *(f"-Xcicc=--orig_src_path_name={place}", "-Xfatbin=-compress-all"),
        *(flag for flag in own if not _OF_GPUS.match(flag)),
        *([gpus[-1], "-fdevice-syntax-only"] if check else gpus),
        *(*ours, "-c", source),
    ]
