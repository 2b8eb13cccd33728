"""What stands in the way of a port, read from what the compilers and the linker say."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, order=True)
class Obstacle:
    file: str
    line: int | None
    code: str
    message: str
    remedy: str

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.line else self.file
        return f"{place}: {self.message}. {self.remedy}"


_GCC = re.compile(r"(?P<file>[^\s:][^:]*):(?P<line>\d+):(?:\d+:)? +(?P<text>.*)")
_NVCC = re.compile(r"(?P<file>[^\s(][^(]*)\((?P<line>\d+)\): (?P<text>.*)")
_USED_AT = re.compile(r"at line (?P<line>\d+) of (?P<file>\S+)")
_ERROR = re.compile(r"(?:fatal |catastrophic )?error(?: #[\w-]+)?: (.*)")
_MISSING = re.compile(r"(\S+): No such file or directory")
_OF_TORCH = r"(?:at|c10|caffe2|py|pybind11|torch)"
_TORCH_HEADER = re.compile(r"(?:ATen|c10|caffe2|pybind11|THC?|torch)/")
# Each gives the scope and the name that is not in it.
_LACKS = [
    re.compile(
        pattern.replace("SCOPE", rf"(?P<scope>{_OF_TORCH}(?:::\w+)*)").replace(
            "NAME", r"(?P<name>~?\w+)"
        )
    )
    for pattern in (
        r"'NAME' is not a member of 'SCOPE[<']",
        r"'NAME' in (?:namespace '|'class |'struct )SCOPE[<'].*does not name a",
        r"'SCOPE::NAME' has not been declared",
        r"'NAME' has not been declared in 'SCOPE'",
        r"(?:class|struct) SCOPE[<'].* has no member named 'NAME'",
        r'(?:namespace|class) "SCOPE[<"].*has no member (?:class )?"NAME"',
    )
]
_UNDECLARED = re.compile(
    r"""(?:identifier )?['"](\w+)['"] (?:was not declared|is undefined|does not name a type)"""
    r"|there are no arguments to '(\w+)'"
)
_TORCH_MACRO = re.compile(r"(?:AT|C10|PYBIND11|THC?|TORCH)_\w+|THC\w+")
# What one error leads a compiler to say next.
_AFTERMATH = re.compile(
    r"expected |request for member|expression must have|.*(was not declared|is undefined"
    r"|does not name a type|template argument \d+ is invalid|<expression error>|<error-type>"
    r"|has not been declared|must be a class or namespace|is not a class|non-class type)"
)
_INSTEAD = {
    "torch::class_": "Bind the class with py::class_, or pass its state as tensors.",
    "torch::CustomClassHolder": "Bind the class with py::class_, or pass its state as tensors.",
    "torch::nn": "Call the at:: function of the same name, or keep the module in Python.",
    "torch::jit": "Load and run the module from Python.",
    "at::TensorIterator": "Loop over data_ptr() of contiguous tensors, or use at:: functions.",
    "at::native": "Call the at:: function of the same name.",
}
_REWRITE = "Rewrite that line with the API that the manual's page on `keel port` lists."


def _unsupported(name: str) -> tuple[str, str, str]:
    remedy = next((text for start, text in _INSTEAD.items() if name.startswith(start)), _REWRITE)
    return "unsupported-api", f"{name} is not supported in a port", remedy


def _explain(text: str) -> tuple[str, str, str]:
    if missing := _MISSING.match(text):
        if _TORCH_HEADER.match(missing[1]):
            remedy = "Replace what is used from it, which is listed too."
            return "unsupported-header", f"<{missing[1]}> is not supported in a port", remedy
        remedy = "Port a checkout that has it, with its submodules, or put its folder on CPATH."
        return "missing-file", f"{missing[1]} is not in the package", remedy
    if own := re.search(r'keel port: ([^"]*)', text):
        return "unsupported-api", own[1], _REWRITE
    for pattern in _LACKS:
        if lacks := pattern.search(text):
            return _unsupported(f"{lacks['scope']}::{lacks['name']}")
    if undeclared := _UNDECLARED.match(text):
        name = undeclared[1] or undeclared[2]
        if _TORCH_MACRO.fullmatch(name):
            return _unsupported(name)
        if re.fullmatch(r"_?Py[A-Z_]\w+", name):
            remedy = "Use a function of that API, which every Python has."
            return "python-api", f"{name} is not in CPython's limited API", remedy
    remedy = "Check that it compiles with torch 2.10 itself; --verbose shows the compiler's words."
    return "compile-error", re.sub(r" \{aka .*?\}|; did you mean.*", "", text)[:300], remedy


def missing_header(output: str) -> str | None:
    found = re.search(rf"fatal error: {_MISSING.pattern}", output)
    return found[1] if found else None


def of_compiler(output: str, source: str, top: Path) -> list[Obstacle]:
    """An error in a header of ours is put at the package's line that led to it."""

    def inside(place: re.Match[str] | None) -> tuple[str, int] | None:
        path = (top / place["file"]).resolve() if place else None
        if place and path and path.is_relative_to(top) and path.is_file():
            return str(path.relative_to(top)), int(place["line"])
        return None

    lines = output.splitlines()
    places = [_GCC.match(line) or _NVCC.match(line) for line in lines]
    found: dict[tuple[str, int], list[Obstacle]] = {}
    latest = None
    for index, place in enumerate(places):
        if place and "required from" in place["text"]:
            latest = inside(place) or latest
        elif place and (error := _ERROR.match(place["text"])):
            # A macro's caller follows the error, and so does nvcc's list of instantiations.
            later = (
                inside(_USED_AT.search(line) or (note if note and "expansion of" in line else None))
                for line, note in zip(
                    lines[index + 1 : index + 40], places[index + 1 :], strict=False
                )
            )
            at = inside(place) or latest or next(filter(None, later), (source, 0))
            found.setdefault(at, []).append(Obstacle(at[0], at[1] or None, *_explain(error[1])))
    if not found:
        return [Obstacle(source, None, *_explain(" ".join(lines[-3:])))]
    return [*_causes([*found.values()])]


def _causes(by_line: list[list[Obstacle]]) -> Iterator[Obstacle]:
    """Leaves out the errors that only follow from others."""
    some_known = any(one.code != "compile-error" for line in by_line for one in line)
    for place, line in enumerate(by_line):
        if known := [one for one in line if one.code != "compile-error"]:
            yield from known
        elif not ((some_known or place) and _AFTERMATH.match(line[0].message)):
            yield line[0]


def of_linker(output: str) -> list[Obstacle]:
    remedy = "Add its source to the extension in setup.py, or its library's folder to LIBRARY_PATH."
    lacking = re.findall(r"undefined reference to `(.*)'|cannot find (-l[^\s:]+)", output)
    texts = [
        f"nothing defines {name}" if name else f"{lib} can't be found" for name, lib in lacking
    ]
    last = " ".join(output.splitlines()[-3:])
    return [Obstacle("setup.py", None, "link-error", text, remedy) for text in texts or [last]]


def distinct(obstacles: Iterable[Obstacle]) -> list[Obstacle]:
    return sorted(set(obstacles), key=lambda one: (one.file, one.line or 0, one.message))
