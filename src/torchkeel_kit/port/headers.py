"""The include folders that stand in for torch's and pybind11's."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from .. import cache, files, resources, toml_file, vendor
from . import schemas

COMPAT = resources.PACKAGE / "include" / "compat"
_NAMES = COMPAT / "headers.toml"

_FLOATING = ("Double", "Float")
_INTEGRAL = ("Byte", "Char", "Int", "Long", "Short")
_COMPLEX = ("ComplexDouble", "ComplexFloat")
_GROUPS = {
    "ALL_TYPES": (*_INTEGRAL, *_FLOATING),
    "ALL_TYPES_AND_COMPLEX": (*_INTEGRAL, *_FLOATING, *_COMPLEX),
    "COMPLEX_TYPES": _COMPLEX,
    "FLOATING_AND_COMPLEX_TYPES": (*_FLOATING, *_COMPLEX),
    "FLOATING_TYPES": _FLOATING,
    "FLOATING_TYPES_AND_HALF": (*_FLOATING, "Half"),
    "INTEGRAL_TYPES": _INTEGRAL,
    "REDUCED_FLOATING_TYPES": ("Half", "BFloat16"),
}


def _dispatch_macros() -> Iterator[str]:
    for group, types in _GROUPS.items():
        for suffix, count in {"": 0, "_AND": 1, **{f"_AND{n}": n for n in range(1, 9)}}.items():
            more = [f"T{place}" for place in range(count)]
            name, first = f"{group}{suffix}", "".join(f"{one}, " for one in more)
            every = [*(f"c10::k{one}" for one in types), *more]
            cases = " ".join(f"AT_DISPATCH_CASE({one}, __VA_ARGS__)" for one in every)
            yield f"#define AT_DISPATCH_CASE_{name}({first}...) {cases}\n"
            yield (
                f"#define AT_DISPATCH_{name}({first}TYPE, NAME, ...) "
                f"AT_DISPATCH_SWITCH(TYPE, NAME, AT_DISPATCH_CASE_{name}({first}__VA_ARGS__))\n"
            )


def _generate(into: Path) -> None:
    pin = vendor.pin("aten")
    methods, functions, operators = schemas.generate(vendor.resolve(pin, into).include / pin.probe)
    texts = defaultdict(str)
    texts["keel/generated/methods.inc"] = methods
    texts["keel/generated/functions.inc"] = functions
    texts["keel/generated/dispatch.inc"] = "".join(_dispatch_macros())
    table = toml_file.read(_NAMES)
    names = {header: table.words(header) for header in table}
    names["keel/compat/torch.h"] += tuple(f"ATen/ops/{name}.h" for name in operators)
    for header, aliases in names.items():
        for alias in aliases:
            texts[alias] += f"#include <{header}>\n"
    for name, text in texts.items():
        (into / name).parent.mkdir(parents=True, exist_ok=True)
        (into / name).write_text(text)


def folders() -> list[Path]:
    """Ours first, then torch's own stable headers."""
    inputs = (_NAMES, Path(__file__), Path(schemas.__file__))
    key = cache.key(vendor.pin("aten").sha256, *map(files.sha256, inputs))
    generated = cache.ensure(cache.root() / "headers" / f"compat-{key}", _generate)
    return [generated, COMPAT, vendor.resolve(vendor.pin("torch"), generated).include]
