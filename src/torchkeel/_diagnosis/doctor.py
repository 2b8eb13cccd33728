"""What is installed, what is in use, and why the rest is not."""

import os
import platform
from typing import Any

import torch

from .._core import native

SCHEMA = 1

# Each has an operator `_load_<name>`, which loads it and returns its path.
_LAZY_LIBRARIES = ("linalg",)


def _present(backend: str) -> dict[str, str]:
    """The devices that torch sees for a backend, with their names."""
    if backend == "cpu":
        return {"cpu": f"{platform.machine()}, {torch.get_num_threads()} threads"}
    if backend == "xpu":
        count = torch.xpu.device_count() if torch.xpu.is_available() else 0
        return {f"xpu:{i}": torch.xpu.get_device_name(i) for i in range(count)}
    if backend != native.backend_for("cuda") or not torch.cuda.is_available():
        return {}
    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    if backend == "rocm":
        return {f"cuda:{i}": f"{gpu.name}, {gpu.gcnArchName}" for i, gpu in enumerate(gpus)}
    return {f"cuda:{i}": f"{gpu.name}, sm_{gpu.major}{gpu.minor}" for i, gpu in enumerate(gpus)}


def _device(device: str, name: str, refusal: str | None) -> dict[str, Any]:
    path = None
    if refusal is None:
        try:
            path = torch.ops.torchkeel._path(torch.empty(0, device=device))
        except RuntimeError as error:
            refusal = str(native.translate(error))
    return {"device": device, "name": name, "path": path, "error": refusal}


def _lazy(name: str, device: str, load: bool) -> dict[str, Any]:
    """Unless `load` is set, `path` and `error` are both None. An empty path means linked in."""
    path = error = None
    if load:
        try:
            path = getattr(torch.ops.torchkeel, f"_load_{name}")(torch.empty(0, device=device))
        except RuntimeError as raised:
            error = str(native.translate(raised))
    return {"name": name, "path": path, "error": error}


def examine(*, load: bool = False) -> dict[str, Any]:
    """The report. With `load`, each backend that has a usable device loads its lazy libraries."""
    backends: list[dict[str, Any]] = [
        {
            "name": name,
            "in_use": backend.reason is None,
            "reason": backend.reason,
            "install": backend.install,
            "libraries": backend.manifests,
            "paths": backend.paths,
            "devices": [_device(*pair, backend.reason) for pair in _present(name).items()],
        }
        for name, backend in native.BACKENDS.items()
    ]
    for entry in backends:
        usable = [device["device"] for device in entry["devices"] if device["path"]]
        entry["lazy"] = [_lazy(name, usable[0], load) for name in _LAZY_LIBRARIES if usable]
    parts = (part for entry in backends for part in (*entry["devices"], *entry["lazy"]))
    return {
        "schema": SCHEMA,
        "ok": all(part["error"] is None for part in parts),
        "torchkeel": {"version": native.PACKAGE.version, "folder": str(native.PACKAGE.folder)},
        "torch": {
            "version": torch.__version__,
            "cuda": torch.version.cuda,
            "hip": torch.version.hip,
            "xpu": torch.version.xpu,
        },
        "python": platform.python_version(),
        "platform": platform.platform(),
        "environment": {k: v for k, v in os.environ.items() if k.startswith("TORCHKEEL_")},
        "backends": backends,
    }


def describe(report: dict[str, Any]) -> list[str]:
    found = report["torch"]
    names = {"hip": "ROCm", "cuda": "CUDA", "xpu": "XPU"}
    runtime = next((f"{names[key]} {found[key]}" for key in names if found[key]), "no GPU support")
    rows = [
        ("torchkeel", "{version} in {folder}".format(**report["torchkeel"])),
        ("torch", f"{found['version']} ({runtime})"),
        ("python", f"{report['python']} on {report['platform']}"),
        *(("setting", f"{name}={value}") for name, value in report["environment"].items()),
    ]
    for backend in report["backends"]:
        rows += [("", ""), *_backend_rows(backend)]
    return [f"{label:11}{text}".rstrip() for label, text in rows]


def _backend_rows(backend: dict[str, Any]) -> list[tuple[str, str]]:
    rows = [(backend["name"], "in use" if backend["in_use"] else f"refused: {backend['reason']}")]
    if backend["install"]:
        rows.append(("  install", backend["install"]))
    for library in backend["libraries"]:
        if receipt := library.get("receipt"):
            rows.append(("  receipt", f"{receipt['name']}: {', '.join(receipt['families'])}"))
        if targets := library.get("gpu_targets"):
            rows.append(("  targets", ", ".join(targets)))
        if runtime := library.get("runtime"):
            linked = runtime["library"] or "linked in"
            rows.append(("  runtime", f"{runtime['name']} {runtime['major']} ({linked})"))
    for name, path in backend["paths"].items():
        rows.append(("  path", f"{name}: {native.describe_path(path)}"))
    for device in backend["devices"]:
        state = f"path {device['path']}" if device["path"] else "can't be used"
        if backend["in_use"] and device["error"]:
            state += f": {device['error']}"
        rows.append(("  device", f"{device['device']} ({device['name']}): {state}"))
    if backend["in_use"] and not backend["devices"]:
        rows.append(("  device", "none found"))
    return rows + [("  lazy", f"{lazy['name']}: {_lazy_state(lazy)}") for lazy in backend["lazy"]]


def _lazy_state(lazy: dict[str, Any]) -> str:
    if lazy["path"] is None:
        return lazy["error"] or "not tried; `doctor --load` loads it"
    return f"loaded from {lazy['path']}" if lazy["path"] else "linked in"
