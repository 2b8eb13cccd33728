"""Writes at:: functions and tensor methods from torch's operator schemas."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

_TYPES = {
    "Tensor": "Tensor",
    "Scalar": "Scalar",
    "Generator": "Generator",
    "int": "int64_t",
    "SymInt": "int64_t",
    "float": "double",
    "bool": "bool",
    "str": "std::string_view",
    **{name: f"c10::{name}" for name in ("ScalarType", "Layout", "Device", "MemoryFormat")},
}
_DEFAULTS = {
    "None": "std::nullopt",
    "True": "true",
    "False": "false",
    "Mean": "Reduction::Mean",
    "long": "kLong",
    "contiguous_format": "MemoryFormat::Contiguous",
}
# What a TensorOptions stands for, and how each is read from one.
_OPTIONS = {
    "dtype": "scalar_type_opt",
    "layout": "layout_opt",
    "device": "device_opt",
    "pin_memory": "pinned_memory_opt",
}
# The headers define these themselves.
_BY_HAND = re.compile(
    r"(contiguous|is_floating_point|is_complex|item|size|stride|sym_\w+|_backward)\b|fill_\.Scalar"
)
# A Scalar can't cross the stable ABI, and going through Python takes microseconds. The commonest
# operators first try a form without one, where that gives just the same.
_SHORTCUTS = {
    r"(eq|ne|lt|le|gt|ge|mul|div|remainder|fmod)_?\.Scalar\(": (
        "if (auto t = keel::compat::as_operand(self, other)) return self.NAME(*t);"
    ),
    r"masked_fill_?\.Scalar\(": (
        "if (auto t = keel::compat::as_tensor(value)) return self.NAME(mask, *t);"
    ),
    r"full\(": (
        "if (options.has_dtype() && !options.requires_grad()) "
        "return empty(size, options).fill_(fill_value);"
    ),
    r"full_like\(": (
        "if (self.layout() == kStrided && !options.requires_grad()) "
        "return empty_like(self, options, memory_format).fill_(fill_value);"
    ),
}
_SCHEMA = re.compile(r"(\w+)(?:\.\w+)?\((.*)\) -> (.*)")
_ARGUMENT = re.compile(r"(\w+)(\(.*?\))?(\??)(?:\[(\d*)\](\??))?(?: (\w+)(?:=(.*))?)?")


class _UnsupportedError(Exception):
    """A schema has a type that the headers lack, such as Dimname."""


@dataclass(frozen=True)
class _Argument:
    type: str
    name: str
    default: str = ""
    written: bool = False
    by_keyword: bool = False

    def declare(self, with_default: bool) -> str:
        kind = f"const {self.type}&" if re.search("Tensor|Scalar\\b", self.type) else self.type
        return f"{kind} {self.name}" + (
            f" = {self.default}" if with_default and self.default else ""
        )


def _parse(text: str, by_keyword: bool = False) -> _Argument:
    found = _ARGUMENT.fullmatch(text)
    if not found or found[1] not in _TYPES:
        raise _UnsupportedError
    base, alias, optional, length, optional_list, name, default = found.groups()
    kind = f"std::optional<{_TYPES[base]}>" if optional else _TYPES[base]
    if length is not None:
        if base == "bool":
            kind = f"std::array<bool, {length}>"
        else:
            template = "List" if optional else "OptionalArrayRef" if optional_list else "ArrayRef"
            kind = f"c10::{template}<{kind}>"
    default = _DEFAULTS.get(default, default or "")
    if base == "str" and default[:1] in "'\"" and default:
        default = json.dumps(default[1:-1])
    default = re.sub(r"^\[(.*)\]$", r"{\1}", default)
    return _Argument(kind, name or "", default, "!" in (alias or ""), by_keyword)


def _arguments(text: str, no_default: Sequence[str]) -> list[_Argument]:
    parts = [*filter(None, text.split(", "))]
    star = parts.index("*") if "*" in parts else len(parts)
    parsed = (_parse(part, place > star) for place, part in enumerate(parts) if place != star)
    return [replace(one, default="") if one.name in no_default else one for one in parsed]


@dataclass(frozen=True)
class _Function:
    """One C++ signature of an operator."""

    name: str
    parameters: Sequence[_Argument]
    result: str
    body: str

    def head(self, scope: str, parameters: Sequence[_Argument], defaults: bool) -> str:
        required = max((i for i, one in enumerate(parameters) if not one.default), default=-1)
        listed = (one.declare(defaults and i > required) for i, one in enumerate(parameters))
        return f"{self.result} {scope}{self.name}({', '.join(listed)})"


def _functions(entry: dict[str, Any], variable: str) -> Iterator[_Function]:
    found = _SCHEMA.fullmatch(entry["func"])
    assert found, entry
    name, arguments = found[1], _arguments(found[2], entry.get("cpp_no_default_args", ()))
    results = [*map(_parse, filter(None, re.sub(r"^\((.*)\)$", r"\1", found[3]).split(", ")))]
    operands = {one.name: one.name for one in arguments}
    parameters, wrap = arguments, "{}"
    if all(any(a.name == option and a.by_keyword for a in arguments) for option in _OPTIONS):
        operands |= {option: f"options.{read}()" for option, read in _OPTIONS.items()}
        if "memory_format" in operands:
            operands["memory_format"] = "keel::compat::format_of(options, memory_format)"
        dtype = next(one for one in arguments if one.name == "dtype")
        options = _Argument("TensorOptions", "options", dtype.default.replace("std::nullopt", "{}"))
        parameters = [
            options if a is dtype else a for a in arguments if a is dtype or a.name not in _OPTIONS
        ]
        wrap = "keel::compat::with_options({}, options)"

    def together(types: Sequence[str]) -> str:
        return f"std::tuple<{', '.join(types)}>" if len(types) > 1 else [*types, "void"][0]

    result = together([one.type.replace("c10::ArrayRef", "std::vector") for one in results])
    call = f"keel::compat::{variable}.call<{result}>({{{', '.join(operands.values())}}})"
    outs = [one for one in arguments if one.written and one.by_keyword]
    body = f"return {wrap.format(call)};"
    if results and all(one.written for one in results):
        result = together(["Tensor&"] * len(results))
        returned = [f"const_cast<Tensor&>({one.name})" for one in outs or arguments[:1]]
        body = f"{call}; return {result if outs[1:] else ''}({', '.join(returned)});"
    for pattern, shortcut in _SHORTCUTS.items():
        if re.match(pattern, entry["func"]):
            body = f"{shortcut.replace('NAME', name)} {body}"
    if outs:
        rest = [one for one in parameters if one not in outs]
        yield _Function(f"{name}_out", [*outs, *rest], result, body)
        yield _Function(f"{name}_outf", parameters, result, body)
    else:
        yield _Function(name, parameters, result, body)


def generate(schemas: Path) -> tuple[str, str, set[str]]:
    """The declarations inside Tensor, all definitions, and the operators' names."""
    with schemas.open("rb") as stream:
        entries = yaml.load(stream, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    variables, methods, definitions, spaces, names = [], [], [], [], set()
    for place, entry in enumerate(entries):
        names.add(re.split(r"[.(]", entry["func"])[0].rstrip("_"))
        try:
            functions = [] if _BY_HAND.match(entry["func"]) else [*_functions(entry, f"op{place}")]
        except _UnsupportedError:
            continue
        variables.append(f"inline Operator op{place}{{{json.dumps('aten::' + entry['func'])}}};")
        variants = entry.get("variants", "function")
        for one in functions:
            if "function" in variants:
                definitions.append(f"inline {one.head('', one.parameters, True)} {{ {one.body} }}")
            if grouped := re.fullmatch(r"(fft|linalg|special)_(\w+)", one.name):
                head = replace(one, name=grouped[2]).head("", one.parameters, True)
                spaces.append(f"namespace torch::{grouped[1]} {{ inline {head} {{ {one.body} }} }}")
            if "method" in variants:
                others = [each for each in one.parameters if each.name != "self"]
                methods.append(f"{one.head('', others, True)} const;")
                head = one.head("Tensor::", others, False)
                definitions.append(f"inline {head} const {{ auto& self = *this; {one.body} }}")
    everything = ["namespace keel::compat {", *variables, "}", "namespace at {", *definitions, "}"]
    return "\n".join([*methods, ""]), "\n".join([*everything, *spaces, ""]), names - {""}
