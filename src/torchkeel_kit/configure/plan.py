"""Everything that is generated for one library: link stubs, units, headers and the manifest."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from .. import backends, releases, resources, vendor
from ..errors import InputError
from ..receipt import catalogue, generate, model, selection
from ..toml_file import suggest

MANIFEST_SCHEMA = 1
# 2.9's stable ABI has no parallel_for, boxing, lists or version gating.
_OLDEST_TORCH = "2.10"


@dataclass(frozen=True)
class Request:
    name: str
    file: str
    version: str
    backend: backends.Backend
    torch_min: str
    architecture: str
    receipt: str
    project: Path
    out: Path
    catalogue: Path | None
    uses: list[str]
    gpu_targets: list[str]
    compilers: list[str]
    # The vendor's runtime, where the compiler brings it: name, major and, if it is shared, SONAME.
    runtime: list[str]
    # The part of the catalogue that a lazy library compiles, and what an ordinary one leaves out.
    families: list[str]
    other_families: list[str]
    kernels: list[str]
    other_kernels: list[str]

    @property
    def headers(self) -> list[str]:
        return [*dict.fromkeys(["torch", *self.backend.headers, *self.uses])]


class _Output:
    """The folder of generated files, and the CMake variables that describe it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.variables: dict[str, list[str]] = {}

    def write(self, name: str, text: str) -> Path:
        """Leaves an unchanged file alone, so that nothing is compiled again."""
        path = self.folder / name
        if not path.is_file() or path.read_text("utf-8") != text:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, "utf-8")
        return path

    def add(self, variable: str, values: Iterable[object]) -> None:
        self.variables.setdefault(variable, []).extend(map(str, values))

    def stub(self, soname: str, functions: Iterable[str]) -> None:
        """A library to link against, in place of the one that torch will have loaded."""
        source = "".join(f'extern "C" void {name}() {{}}\n' for name in functions)
        self.write(f"stubs/{soname}.cpp", source)
        self.add("stubs", [soname])

    def finish(self) -> None:
        lines = (f"set(plan_{k} [==[{';'.join(v)}]==])\n" for k, v in self.variables.items())
        self.write("plan.cmake", "".join(lines))


def write_plan(request: Request) -> None:
    out = _Output(request.out)
    out.add("inputs", [resources.PINS])
    _link_stubs(request, out)
    kernels = catalogue.load(request.catalogue) if request.catalogue else None
    gpu_targets, receipt = _kernels(request, kernels, out)
    out.add("flags", request.backend.flags("", gpu_targets, request.architecture) or ())
    _instruction_sets(request, out)
    listed = "".join(f'"{target}", ' for target in gpu_targets)
    out.write("keel_gpu_targets.inc", f"{listed}\n")
    manifest = {
        "schema": MANIFEST_SCHEMA,
        "name": request.name,
        "library": request.file,
        "version": request.version,
        "backend": request.backend.name,
        "torch_min": request.torch_min,
        "namespaces": [],  # KeelNamespaces.cmake fills it in, once the library is linked.
        "runtime": _runtime(request, out),
        "gpu_targets": gpu_targets,
        "receipt": receipt,
        "paths": _paths(request, kernels),
        "compilers": request.compilers,
        "headers": _headers(request, out),
    }
    _licences(request, out)
    out.write("manifest.json", json.dumps(manifest, indent=2) + "\n")
    out.finish()


def _paths(request: Request, kernels: catalogue.Catalogue | None) -> dict[str, dict[str, str]]:
    listed, name = kernels.paths if kernels else {}, request.backend.name
    return listed.get(f"{name}-{request.architecture}") or listed.get(name, {})


def _instruction_sets(request: Request, out: _Output) -> None:
    """Those that EACH_CPU compiles for, under their names in <keel/cpu.h>."""
    for name, needs in {"Portable": "", "Avx2": "avx2", "Avx512": "avx512"}.items():
        flags = backends.DEFAULT.flags(needs, (), request.architecture)
        if flags is not None:
            out.add("cpus", [name])
            out.add(f"cpu_flags_{name}", flags)


def _link_stubs(request: Request, out: _Output) -> None:
    """Stand-ins for libtorch that export the shims of TORCH_MIN, and so enforce it at link time."""
    known = releases.minors()
    floors = known[known.index(_OLDEST_TORCH) :]
    if request.torch_min not in floors:
        raise InputError(
            f"TORCH_MIN can't be {request.torch_min}. Choose from: {', '.join(floors)}."
        )
    major, minor = map(int, request.torch_min.split("."))
    out.add("torch_version", [f"0x{major:02x}{minor:02x}000000000000"])
    shims = {soname: sorted(names) for soname, names in releases.shims(request.torch_min).items()}
    linked = {"libtorch_cpu.so": shims["libtorch_cpu.so"], **request.backend.torch_libraries(shims)}
    for soname, functions in linked.items():
        out.stub(soname, functions)


def _runtime(request: Request, out: _Output) -> dict[str, object] | None:
    """Provides for linking the vendor's runtime. Returns what the manifest says of it."""
    runtime = request.backend.runtime(request.project, request.runtime)
    if runtime is None:
        return None
    if runtime.functions:
        out.stub(str(runtime.library), runtime.functions)
    for variable, value in runtime.variables.items():
        out.add(variable, [value])
    return {"name": runtime.name, "major": runtime.major, "library": runtime.library}


def _headers(request: Request, out: _Output) -> dict[str, dict[str, str | None]]:
    used = {}
    for name in request.headers:
        pin = vendor.pin(name)
        headers = vendor.resolve(pin, request.project)
        out.add("includes", [headers.include])
        others = {"folder": None, "submodule": pin.submodule_version or pin.version}
        version = others.get(headers.origin, pin.version)
        digest = vendor.digest(headers.include, pin.folders)
        used[name] = {"version": version, "origin": headers.origin, "sha256": digest}
    return used


def _licences(request: Request, out: _Output) -> None:
    """Those of the code that is compiled or linked into the library, the kit's own included."""
    names = [*request.headers, *request.backend.static_runtimes]
    own = out.write("keel.txt", resources.LICENCE.read_text("utf-8"))
    out.add("licences", [own, *(resources.LICENCES / f"{name}.txt" for name in names)])


def _gpu_targets(request: Request, default: tuple[str, ...]) -> tuple[str, ...]:
    known = request.backend.targets
    for target in request.gpu_targets:
        if target not in known:
            raise InputError(f"unknown GPU target {target!r}. {suggest(target, known)}")
    return tuple(request.gpu_targets) or default


def _own_kernels(request: Request, kernels: catalogue.Catalogue) -> set[str]:
    """A kernel that a library names is that library's, whichever has the rest of its family."""
    names = [kernel.name for kernel in kernels.kernels if request.backend.name in kernel.backends]
    for kind, asked, known in (
        ("family", request.families, kernels.families),
        ("kernel", request.kernels, names),
    ):
        for word in asked:
            if word not in known:
                raise InputError(f"unknown {kind} {word!r}. {suggest(word, known)}")
    lazy = request.families or request.kernels
    families = {*(request.families if lazy else kernels.families)} - {*request.other_families}
    of_families = {kernel.name for kernel in kernels.kernels if {*kernel.families} & {*families}}
    return (of_families - {*request.other_kernels}) | {*request.kernels}


def _kernels(
    request: Request, kernels: catalogue.Catalogue | None, out: _Output
) -> tuple[tuple[str, ...], dict[str, object] | None]:
    """Writes the units that the receipt selects. Returns the GPU targets and a summary."""
    backend = request.backend
    if kernels is None:
        return _gpu_targets(request, backend.default_targets), None
    receipt = model.load(request.receipt or model.DEFAULT, kernels)
    gpu_targets = _gpu_targets(request, receipt.gpu_targets.get(backend.name, ()))
    receipt = replace(receipt, gpu_targets={backend.name: gpu_targets})
    selected = selection.units(kernels, receipt, backend.name, request.architecture)
    own = _own_kernels(request, kernels)
    units = [unit for unit in selected if unit.kernel.name in own]
    for index, unit in enumerate(units):
        source = out.write(f"units/{unit.name}.{backend.unit_suffix}", generate.source(unit))
        out.add("units", [source])
        out.add(f"unit_flags_{index}", unit.flags if backend.flags_for_each_unit else ())
    # One table for all of a backend's libraries, since KEEL_LAZY=OFF links them into one.
    out.write("keel_receipt.inc", generate.dispatch_table(kernels, receipt, selected))
    out.add("inputs", [kernels.path, *kernels.included, *receipt.files])
    return gpu_targets, {
        "name": receipt.name,
        "families": receipt.families,
        "units": [unit.name for unit in units],
    }
