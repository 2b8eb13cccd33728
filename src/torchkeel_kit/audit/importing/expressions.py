"""Follows values through expressions, and notes the calls that load a library."""

import abc
import ast
import re
from dataclasses import dataclass, field, replace

from ... import releases
from ...releases import names
from . import values
from .events import DLOPEN, IMPORT, Event, Load, Truth, Versions, When
from .package import Package
from .values import CUDA, FILE, UNKNOWN, Scope, Value, blend

_OPENS = re.compile(r"CDLL|PyDLL|dlopen|LoadLibrary|load_lib\w*")
_OPENS_MODULE = ("spec_from_file_location", "ExtensionFileLoader", "load_dynamic")
_EXISTS = ("exists", "isfile", "is_file")
_ON_LINUX = {"sys.platform": "linux", "os.name": "posix", "platform.system": "Linux"}
_OF_MACHINE = re.compile(
    r"torch\.(cuda|xpu|mps|backends|accelerator|version\.[chx])|platform\.|os\.(environ|getenv)"
    r"|sys\.version_info|.*\.(find_spec|find_library|which)$"
)
_VERSIONS = ("torch.__version__", "torch.version.__version__", "torch.torch_version.__version__")
_ONE_LIBRARY = re.compile(r"[\w.-]+\.so")


@dataclass
class Frame:
    """One module's body, or one call of a function."""

    # Where the code is written.
    module: str
    scope: Scope
    # Those of the module that is being imported.
    events: list[Event]
    depth: int = 0
    # It is in a loop that runs to its end.
    looping: bool = False
    results: list[Value] = field(default_factory=list)


class Expressions(abc.ABC):
    def __init__(self, package: Package, versions: Versions) -> None:
        self.package, self.versions = package, versions
        self.scopes: dict[str, Scope] = {}

    @abc.abstractmethod
    def spend(self) -> None: ...

    @abc.abstractmethod
    def run_function(
        self, callee: Value, given: list[Value], named: dict[str, Value], frame: Frame, when: When
    ) -> Value: ...

    @abc.abstractmethod
    def run_import(self, module: str, frame: Frame, when: When) -> None: ...

    def value(self, node: ast.AST, frame: Frame, when: When) -> Value:
        self.spend()

        def of(part: ast.AST) -> Value:
            return self.value(part, frame, when)

        match node:
            case ast.Constant(value=str(text)):
                return values.of_text(text)
            case ast.Constant(value=True | False as fact):
                return Value(truth=values.known(fact, self.versions))
            case ast.Name(id=name):
                return frame.scope.get(name) or Value(dotted=name)
            case ast.Attribute(value=owner, attr=name):
                return self.member(of(owner), name)
            case ast.Call():
                return self._call(node, frame, when)
            case ast.JoinedStr(values=parts):
                found = [of(part) for part in parts]
                pattern = "".join(part.exactly or "*" for part in found)
                gaps = (v for v, p in zip(found, parts, strict=True) if type(p) is not ast.Constant)
                return blend([values.of_text(pattern), *gaps])
            case ast.FormattedValue(value=inner):
                return of(inner)
            case ast.BinOp(left=left, op=ast.Add(), right=right):
                sides = of(left), of(right)
                return blend([*sides, values.of_text("".join(s.exactly or "*" for s in sides))])
            case ast.Tuple(
                elts=[ast.Constant(value=int(major)), ast.Constant(value=int(n)), *rest]
            ):
                patch = [part.value for part in rest[:1] if isinstance(part, ast.Constant)]
                small = [x for x in (major, n, *patch) if isinstance(x, int) and x < 1000]
                return Value(frozenset([".".join(map(str, small))]))
            case ast.UnaryOp(op=ast.Not(), operand=inner):
                found = [of(inner)]
                return replace(blend(found), truth=~found[0].truth)
            case ast.BoolOp():
                return self._logic(node, frame, when)
            case ast.Compare(left=left, ops=[relation], comparators=[right]):
                sides = of(left), of(right)
                truth = values.compare(sides[0], relation, sides[1], self.versions)
                made = blend(sides)
                kept = made.texts & {CUDA} if isinstance(relation, ast.NotEq) else frozenset()
                made = replace(made, texts=kept, truth=truth)
                orders = not isinstance(relation, ast.Is | ast.IsNot)
                return replace(made, tests_version=made.of_version and orders)
            case ast.IfExp(test=test, body=body, orelse=other):
                truth = of(test).truth
                branches = (body, when.given(truth)), (other, when.given(~truth))
                found = [
                    self.value(part, frame, there)
                    for part, there in branches
                    if there.may or there.spared
                ]
                return found[0] if len(found) == 1 else blend(found)
            case ast.Subscript(value=whole, slice=ast.Constant(value=0)):
                return values.first_part(of(whole))
            case ast.Lambda():
                return UNKNOWN
        return blend(of(part) for part in ast.iter_child_nodes(node))

    def member(self, owner: Value, name: str) -> Value:
        scope = None if owner.function else owner.scope or self.scopes.get(owner.dotted)
        if scope is not None and (found := scope.get(name)):
            return replace(found, instance=owner) if found.function and owner.scope else found
        dotted = f"{owner.dotted}.{name}"[-200:]
        if text := _ON_LINUX.get(dotted):
            return Value(exactly=text, dotted=dotted)
        if name == "TYPE_CHECKING":
            return Value(truth=Truth(false=self.versions))
        of_version = owner.of_version or dotted in _VERSIONS
        of_machine = owner.of_machine or bool(_OF_MACHINE.match(dotted))
        texts = owner.texts | {CUDA} if dotted == "torch.version.cuda" else owner.texts
        return Value(texts, of_version, of_machine, dotted=dotted)

    def _logic(self, node: ast.BoolOp, frame: Frame, when: When) -> Value:
        is_and = isinstance(node.op, ast.And)
        truth, found = values.known(is_and, self.versions), []
        for part in node.values:
            found.append(self.value(part, frame, when.given(truth if is_and else ~truth)))
            truth = truth & found[-1].truth if is_and else truth | found[-1].truth
        return replace(blend(found), truth=truth)

    def _call(self, node: ast.Call, frame: Frame, when: When) -> Value:
        owner = UNKNOWN
        if isinstance(node.func, ast.Attribute):
            owner = self.value(node.func.value, frame, when)
            callee = self.member(owner, node.func.attr)
        else:
            callee = self.value(node.func, frame, when)
        given = [self.value(part, frame, when) for part in node.args]
        named = {word.arg or "": self.value(word.value, frame, when) for word in node.keywords}
        if callee.function:
            return self.run_function(callee, given, named, frame, when)
        made = blend([callee, *given, *named.values()])
        if callee.scope is not None:
            made = replace(made, scope=callee.scope)
            if (start := self.member(made, "__init__")).function:
                self.run_function(start, given, named, frame, when)
            return made
        name, first = callee.dotted.rpartition(".")[2], (given or [UNKNOWN])[0]
        if _OPENS.fullmatch(name) or name in _OPENS_MODULE:
            path = blend([*given, *named.values()])
            is_source = any(text.endswith(".py") for text in path.texts)
            if not is_source:
                self._load(path, IMPORT if name in _OPENS_MODULE else DLOPEN, frame, when)
            return UNKNOWN
        if name in ("import_module", "__import__"):
            return self._import(first, frame, when)
        if name in ("append", "extend", "add") and isinstance(node.func, ast.Attribute):
            if isinstance(node.func.value, ast.Name):
                frame.scope[node.func.value.id] = made
        elif name in _EXISTS and self._names_library(made, frame):
            return Value(truth=Truth(true=self.versions))
        elif name in _EXISTS and _is_own_library(made):
            return Value(truth=Truth(false=self.versions))
        elif name == "hasattr" and first.dotted.startswith("torch") and given[-1].exactly:
            return Value(truth=self.torch_has(first.dotted, given[-1].exactly))
        elif name == "startswith" and owner.exactly and first.exactly:
            return Value(truth=values.known(owner.exactly.startswith(first.exactly), self.versions))
        elif name == "len":
            return replace(made, of_version=False)
        elif name == "lower" and owner.exactly:
            return values.of_text(owner.exactly.lower())
        elif callee.dotted in ("os.getenv", "os.environ.get"):  # No variable is taken to be set.
            default = (given[1:] or [values.of_text("")])[0].exactly
            truth = Truth() if default is None else values.known(bool(default), self.versions)
            return Value(of_machine=default is None, exactly=default, truth=truth)
        elif name in ("glob", "rglob", "list", "sorted") and self._names_library(made, frame):
            return replace(made, truth=Truth(true=self.versions))
        elif name == "version" and first.exactly == "torch":
            return Value(of_version=True)
        return callee if callee.dotted == "platform.system" else made

    def _names_library(self, path: Value, frame: Frame) -> bool:
        return not path.of_version and bool(self.package.named_by(path.texts, frame.module))

    def torch_has(self, module: str, name: str | None) -> Truth:
        facts = {v: names.has(releases.minor_of(v), module, name) for v in self.versions}
        true, false = (frozenset(v for v in facts if facts[v] is fact) for fact in (True, False))
        return Truth(true, false, of_feature=True)

    def _load(self, path: Value, kind: str, frame: Frame, when: When) -> None:
        found = self.package.named_by(path.texts, frame.module)
        is_unnamed = (
            not found and FILE in path.texts and not any(".so" in t[1:] for t in path.texts)
        )
        load = Load(when, kind, found, path.texts, frame.looping, path.of_version, is_unnamed)
        frame.events.append(load)

    def _import(self, name: Value, frame: Frame, when: When) -> Value:
        if name.exactly and not name.exactly.startswith("."):
            self.run_import(name.exactly, frame, when)
            return Value(dotted=name.exactly)
        if any(lib.is_module for lib in self.package.named_by(name.texts, frame.module)):
            self._load(name, IMPORT, frame, when)
        return UNKNOWN


def _is_own_library(path: Value) -> bool:
    """Whether it is one library's whole name, beside the module that asks."""
    others = path.texts - {FILE}
    is_plain = FILE in path.texts and len(others) == 1 and not path.of_version
    return is_plain and bool(_ONE_LIBRARY.fullmatch(min(others)))
