"""Compiles and links a package's extensions, and gathers all that stands in the way."""

import os
import re
import subprocess
import sys
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from .. import cache, releases
from ..progress import say
from . import flags, obstacles, source
from .obstacles import Obstacle
from .setup_script import Extension
from .toolchain import OLDEST_TORCH, Toolchain

_SUPPORT = Path(__file__).with_name("support")
_CALLS_PYTHON = re.compile(rb"\b(Py[A-Z][A-Za-z]+_[A-Z]\w*|Py_[A-Z]\w+)\s*\(")
# torch has loaded these, or they are linked in.
_NOT_LINKED = re.compile(
    r"(c10|torch|caffe2|python|cudart|cuda$|cublas|cusparse|cusolver|curand|cufft|gomp).*"
)
# A port finds NVIDIA's functions among libtorch_cuda's own dependencies, of whichever CUDA major.
_PROVIDERS = {
    "libtorch_cuda.so": re.compile(r"(cublas|cusparse|cusolver|curand|cufft)[A-Z]\w*"),
    "libcuda.so.1": re.compile(r"cu[A-Z]\w*"),
}
# The module's entry, and C functions for ctypes.
_EXPORTS = "{ global: [A-Za-z]*; local: *; };\n"
_MOST_MISSING_HEADERS = 50


@dataclass
class Compiler:
    top: Path
    tools: Toolchain
    scratch: Path
    # Whether it only looks for errors.
    check: bool
    verbose: bool
    found: list[Obstacle] = field(default_factory=list)

    def build(self, extensions: Sequence[Extension]) -> dict[str, Path]:
        """Each extension's library, by its place in the wheel. Nothing if any was `found`."""
        commands = {
            extension.path: [self._command(extension, name) for name in extension.sources]
            for extension in extensions
        }
        cuda = any(extension.needs_cuda for extension in extensions)
        support = [] if self.check else self._support(cuda)
        work = [*support, *dict.fromkeys(filter(None, (c for cs in commands.values() for c in cs)))]
        jobs = int(os.environ.get("MAX_JOBS") or len(os.sched_getaffinity(0)))
        with ThreadPoolExecutor(jobs) as pool:
            objects = {}
            for place, (command, made) in enumerate(
                zip(work, pool.map(self._compile, work), strict=True), 1
            ):
                objects[command] = made
                say(f"[{place}/{len(work)}] {Path(command[-1]).name}")
        if self.found or self.check:
            return {}
        shared = [objects[command] for command in support]
        return {
            e.path: self._link(
                e, [*(objects[c] for c in commands[e.path]), *shared[: 1 + e.needs_cuda]]
            )
            for e in extensions
        }

    def _run(self, command: Iterable[object]) -> subprocess.CompletedProcess[str]:
        variables = {**os.environ, **self.tools.variables(), "LC_ALL": "C", "CCACHE_NOHASHDIR": "1"}
        variables.setdefault("CCACHE_COMPILERCHECK", "content")
        done = subprocess.run(
            [*map(str, command)],
            cwd=self.top,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            check=False,
        )
        if self.verbose and done.returncode:
            print(*done.args, f"\n{done.stdout}", file=sys.stderr)
        return done

    def _command(self, extension: Extension, name: str) -> tuple[str, ...]:
        name = os.path.relpath(self.top / name, self.top)
        if not (self.top / name).is_file():
            remedy = "Port a checkout of the repository, with its submodules."
            problem = ("missing-file", f"its source {name} is not in the package", remedy)
        elif not name.endswith(source.SUFFIXES):
            remedy = "Have setup.py turn it into C or C++ first."
            problem = ("unsupported-build", f"{name} is not C, C++ or CUDA", remedy)
        else:
            command = flags.command(extension, name, self.tools, self.top, self.check)
            if not {"-rdc=true", "-dc", "--relocatable-device-code=true"} & {*command}:
                return tuple(command)
            remedy = "Move the device functions that files share into a header, and drop that flag."
            problem = ("unsupported-build", "relocatable device code is not supported", remedy)
        self.found.append(Obstacle("setup.py", None, *problem))
        return ()

    def _support(self, cuda: bool) -> list[tuple[str, ...]]:
        """The commands for its part that every library has, and for the one for CUDA."""
        names = sorted({path.name for path in _SUPPORT.glob("*.cpp")} - {"cuda.cpp"})
        included = [word for name in names[1:] for word in ("-include", str(_SUPPORT / name))]
        if any(_CALLS_PYTHON.search(path.read_bytes()) for path in source.code(self.top)):
            included.append("-DKEEL_COMPAT_KEEPS_GIL")
        start = (self.tools.program("g++"), "-std=c++17", "-O2", *flags.host(self.tools), "-c")
        commands = [(*start, *flags.common(self.tools, False), *included, str(_SUPPORT / names[0]))]
        if cuda:
            commands.append(
                (*start, *flags.common(self.tools, True), "-DUSE_CUDA", str(_SUPPORT / "cuda.cpp"))
            )
        return commands

    def _compile(self, command: Sequence[str]) -> Path:
        made = self.scratch / f"{cache.key(*command)}.o"
        # A header of torch that we lack is often included for nothing, or for names that we have.
        # So the usual ones take its place, and it is reported only if something else then fails.
        substitutes = made.with_suffix("")
        outputs = ["-o", made, "-MD", "-MF", made.with_suffix(".d")]
        lacking: list[Obstacle] = []
        for _ in range(_MOST_MISSING_HEADERS):
            done = self._run(["ccache", *command, *outputs, *[f"-I{substitutes}"] * bool(lacking)])
            if not done.returncode:
                # pybind11's headers change what its other functions do.
                self.found += [one for one in lacking if "pybind11/" in one.message]
                return made
            found = obstacles.of_compiler(done.stdout, command[-1], self.top)
            headers = [one for one in found if one.code == "unsupported-header"]
            missing = obstacles.missing_header(done.stdout)
            if not headers or not missing or ".." in missing:
                break
            lacking += headers
            usual = "cuda_libraries" if "/cuda/" in missing else "torch"
            (substitutes / missing).parent.mkdir(parents=True, exist_ok=True)
            (substitutes / missing).write_text(f"#include <keel/compat/{usual}.h>\n")
        # Without a file of its own, the rest is noise.
        self.found += [
            *lacking,
            *(one for one in found if not missing or one.code != "compile-error"),
        ]
        return made

    def _stub(self, soname: str, functions: Iterable[str]) -> Path:
        """A library to link against, in place of the one that torch will have loaded."""
        text = "".join(f"void {name}() {{}}\n" for name in sorted(functions))
        made = self.scratch / cache.key(text) / soname
        if not made.exists():
            made.parent.mkdir(exist_ok=True)
            (code := made.with_name("stub.c")).write_text(text)
            options = ("-shared", "-fPIC", "-nostdlib", f"-Wl,-soname,{soname}")
            self._run([self.tools.program("gcc"), *options, code, "-o", made]).check_returncode()
        return made

    def _link(self, extension: Extension, objects: Sequence[Path]) -> Path:
        made = self.scratch / f"{extension.name}.so"
        (exports := self.scratch / "exports.map").write_text(_EXPORTS)
        listed = self._run(
            [self.tools.program("nm"), "--undefined-only", "--just-symbols", *objects]
        )
        wanted = sorted({*listed.stdout.split()})
        provided = {
            name: [*filter(pattern.fullmatch, wanted)] for name, pattern in _PROVIDERS.items()
        }
        provided["libtorch_cpu.so"] = [*releases.shims(OLDEST_TORCH)["libtorch_cpu.so"]]
        own = [
            *(f"-L{folder}" for folder in extension.library_dirs),
            *([f"-L{self.tools.host / 'lib'}"] if self.tools.host else []),
            *extension.extra_objects,
            *(f"-l{name}" for name in extension.libraries),
            *(flag for flag in extension.extra_link_args if "rpath" not in flag),
        ]
        cuda = [f"-L{self.tools.cuda_runtime}", "-lcudart_static"] if extension.needs_cuda else []
        done = self._run(
            [
                *(
                    self.tools.program("g++"),
                    "-shared",
                    self.tools.compilers.link_flags,
                    "-o",
                    made,
                ),
                "-Wl,--as-needed,--gc-sections,--no-undefined,--exclude-libs=ALL,-Bsymbolic",
                "-Wl,-z,relro,-z,now,-z,noexecstack,--build-id=sha1",
                f"-Wl,--version-script={exports},--dependency-file={made}.d",
                *(f"-Wl,--ignore-unresolved-symbol={n}" for n in wanted if re.match("_?Py", n)),
                *objects,
                *(
                    flag
                    for flag in own
                    if not (flag.startswith("-l") and _NOT_LINKED.fullmatch(flag[2:]))
                ),
                *cuda,
                *(self._stub(name, functions) for name, functions in provided.items() if functions),
                # cmake/KeelLink.cmake says why there are two.
                *(
                    self.tools.compilers.variables["KEEL_LIBSTDCXX"],
                    "-l:libstdc++.a",
                    "-static-libstdc++",
                ),
                *("-lgomp", "-ldl", "-lrt", "-pthread"),
            ]
        )
        if done.returncode:
            self.found += obstacles.of_linker(done.stdout)
        return made
