"""Walks the statements that an import would run, into the package's own modules and functions.

Both branches of a condition that it can't decide are walked, as code that may run. A loop's body is
walked once. An import from another package is noted, and not entered.
"""

import ast
import re
import sys
import warnings
from collections import ChainMap
from dataclasses import replace

from .events import (
    DLOPEN,
    IMPORT,
    OTHER,
    Event,
    Foreign,
    Import,
    Load,
    Refusal,
    Trace,
    Truth,
    Versions,
    When,
)
from .expressions import Expressions, Frame
from .package import Package
from .values import CUDA, FILE, UNKNOWN, Scope, Value, blend, first_part

_DEEPEST_CALL = 6
# Of expressions and statements: for one call that a module's body makes, and for the package.
_STEPS_OF_CALL, _STEPS = 10_000, 1_500_000
# In bytes. Its syntax trees take some tens of times as much memory.
_MOST_SOURCE = 8 << 20
_LOADS = re.compile(rb"load_library\(|CDLL\(|LoadLibrary\(")
_ALL = (IMPORT, DLOPEN, OTHER)
_CATCHES = {"Exception": _ALL, "BaseException": _ALL, IMPORT: (IMPORT,), DLOPEN: (DLOPEN,)}


class _SpentError(Exception):
    pass


def trace(package: Package, versions: Versions) -> Trace:
    """What importing its packages does, under each of these versions of torch."""
    walk, found = Walk(package, versions), Trace()
    events = [event for entry in package.entries() for event in walk.importing(entry)]
    seen: set[Event] = set()
    pending = [(event, walk.always) for event in reversed(events)]
    while pending:
        event, outer = pending.pop()
        event = replace(event, when=event.when.within(outer))
        if event in seen:
            continue
        seen.add(event)
        if isinstance(event, Import):
            pending += [(inner, event.when) for inner in reversed(walk.events[event.module])]
        elif isinstance(event, Load):
            found.loads.append(event)
        elif isinstance(event, Foreign):
            found.foreign.append(event)
        elif event.kind not in event.when.caught:
            found.refusals.append(event)
        if len(seen) > _STEPS // 10:
            return replace(found, complete=False)
    return replace(found, complete=walk.complete)


class Walk(Expressions):
    def __init__(self, package: Package, versions: Versions) -> None:
        super().__init__(package, versions)
        self.always = When(versions, versions)
        # For each module that was reached, what its own body does.
        self.events: dict[str, list[Event]] = {}
        self.complete = True
        # The modules in which a call that is cut short may hide a load.
        self._loading: set[str] = set()
        self._steps, self._limit, self._parsed = 0, _STEPS, 0

    def spend(self) -> None:
        self._steps += 1
        if self._steps > self._limit:
            raise _SpentError

    def importing(self, module: str) -> list[Event]:
        """What `import module` does. Each `Import` stands for that module's `events`."""
        frame = Frame("", {}, [])
        self._enter(module, frame, self.always)
        return frame.events

    def run_import(self, module: str, frame: Frame, when: When) -> None:
        self._require(module, None, frame, when)
        self._enter(module, frame, when)

    def _enter(self, module: str, frame: Frame, when: When) -> None:
        parts = module.split(".")
        for name in (".".join(parts[:end]) for end in range(1, min(len(parts), 32) + 1)):
            # In one folder, an extension module outranks a source file.
            if libraries := self.package.extensions.get(name):
                frame.events.append(Load(when, IMPORT, tuple(libraries)))
            elif name in self.package.modules:
                frame.events.append(Import(when, name))
                if name not in self.events:
                    self._module(name)

    def _require(self, module: str, name: str | None, frame: Frame, when: When) -> None:
        top = module.partition(".")[0]
        if top != "torch" or top in self.package.tops:
            if top and top not in sys.stdlib_module_names and not self.package.has(module):
                frame.events.append(Foreign(when, module, name))
        elif (lacking := when.given(~self.torch_has(module, name))).sure:
            what = f"{name} from {module}" if name else module
            reason = f"imports {what}, which this torch lacks ({self._path(frame)})"
            frame.events.append(Refusal(replace(lacking, by_version=False), IMPORT, reason))

    def _path(self, frame: Frame) -> str:
        return self.package.modules[frame.module]

    def _module(self, name: str) -> None:
        self.events[name], self.scopes[name] = [], {}
        self.scopes[name]["__path__"] = Value(frozenset([FILE]))
        self.scopes[name].update(__name__=Value(exactly=name), __file__=Value(frozenset([FILE])))
        source = self.package.read(name) if self._steps < _STEPS else None
        self._parsed += len(source or b"")
        source = source if self._parsed <= _MOST_SOURCE else None
        if _LOADS.search(source or b""):
            self._loading.add(name)
        limit, self._limit = self._limit, _STEPS
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                body = ast.parse(source or b"").body
            self._block(body, Frame(name, self.scopes[name], self.events[name]), self.always)
        except (SyntaxError, ValueError, RecursionError, MemoryError, _SpentError):
            source = None
        self._limit = limit
        self.complete &= source is not None

    def run_function(
        self, callee: Value, given: list[Value], named: dict[str, Value], frame: Frame, when: When
    ) -> Value:
        code, made = callee.function, blend([*given, *named.values()])
        if code is None or callee.scope is None or frame.depth >= _DEEPEST_CALL:
            return made
        scope: Scope = ChainMap({}, callee.scope)
        inner = Frame(callee.dotted, scope, frame.events, frame.depth + 1, frame.looping)
        is_static = any(_last_name(one) == "staticmethod" for one in code.decorator_list)
        given = [callee.instance, *given] if callee.instance and not is_static else given
        ordered = [*code.args.posonlyargs, *code.args.args]
        for parameter in (*ordered, *code.args.kwonlyargs, code.args.vararg, code.args.kwarg):
            if parameter:
                scope[parameter.arg] = made if parameter is code.args.vararg else UNKNOWN
        for parameter, default in zip(ordered[::-1], code.args.defaults[::-1], strict=False):
            if isinstance(default, ast.Constant):
                scope[parameter.arg] = self.value(default, inner, when)
        scope.update({p.arg: value for p, value in zip(ordered, given, strict=False)}, **named)
        first, limit = len(frame.events), self._limit
        self._limit = min(limit, self._steps + _STEPS_OF_CALL)
        try:
            self._block(code.body, inner, when)
        except _SpentError:
            inner.results.append(made)
            self.complete &= callee.dotted not in self._loading
        self._limit = limit
        # One that tries libraries in turn, and raises if none has loaded.
        if isinstance(code.body[-1], ast.Raise):
            for index, event in enumerate(frame.events[first:], first):
                if isinstance(event, Load) and event.when.caught != when.caught:
                    bare = replace(event.when.perhaps, caught=when.caught, chosen=True)
                    frame.events[index] = replace(event, when=bare)
        return inner.results[0] if len(inner.results) == 1 else blend(inner.results)

    def _block(self, body: list[ast.stmt], frame: Frame, when: When) -> When:
        """Returns when the code after it runs."""
        for node in body:
            if not (when.may or when.spared):
                break
            self.spend()
            when = self._statement(node, frame, when)
        return when

    def _statement(self, node: ast.stmt, frame: Frame, when: When) -> When:
        match node:
            case ast.Import(names=aliases):
                for alias in aliases:
                    self.run_import(alias.name, frame, when)
                    bound = alias.name if alias.asname else alias.name.partition(".")[0]
                    frame.scope[alias.asname or bound] = Value(dotted=bound)
            case ast.ImportFrom():
                self._import_from(node, frame, when)
            case ast.FunctionDef(name=name):
                frame.scope[name] = Value(dotted=frame.module, scope=frame.scope, function=node)
            case ast.ClassDef(name=name, body=body):
                frame.scope[name] = Value(
                    scope={
                        one.name: Value(dotted=frame.module, scope=frame.scope, function=one)
                        for one in body
                        if isinstance(one, ast.FunctionDef)
                    }
                )
            case ast.Assign(targets=targets, value=source):
                self._bind(targets, self.value(source, frame, when), frame, when)
            case ast.AnnAssign(target=target, value=ast.expr() as source):
                self._bind([target], self.value(source, frame, when), frame, when)
            case ast.AugAssign(target=target):
                self._bind([target], self.value(node, frame, when), frame, when)
            case ast.Expr(value=source):
                self.value(source, frame, when)
            case ast.If():
                return self._if(node, frame, when)
            case ast.Try():
                return self._try(node, frame, when)
            case ast.With(items=items, body=body):
                calls = [i.context_expr for i in items if isinstance(i.context_expr, ast.Call)]
                kinds = [a for c in calls if _last_name(c.func) == "suppress" for a in c.args]
                inside = replace(when, caught=when.caught | _caught(kinds))
                return replace(self._block(body, frame, inside), caught=when.caught)
            case ast.For() | ast.While():
                return self._loop(node, frame, when)
            case ast.Raise() | ast.Assert():
                return self._raise(node, frame, when)
            case ast.Return() | ast.Break() | ast.Continue():
                if isinstance(node, ast.Return) and node.value:
                    frame.results.append(self.value(node.value, frame, when))
                return When(frozenset(), frozenset(), when.caught)
        return when

    def _import_from(self, node: ast.ImportFrom, frame: Frame, when: When) -> None:
        up = node.level - self.package.is_folder(frame.module)
        base = frame.module.split(".")[: -up or None] if node.level else []
        module = ".".join([*base, *filter(None, [node.module])])
        self.run_import(module, frame, when)
        for alias in node.names:
            if alias.name == "*":
                offered = self.scopes.get(module, {}).items()
                frame.scope.update({name: value for name, value in offered if name[0] != "_"})
                continue
            whole = f"{module}.{alias.name}"
            if self.package.has(whole):
                self._enter(whole, frame, when)
            else:
                self._require(module, alias.name, frame, when)
            frame.scope[alias.asname or alias.name] = self.member(Value(dotted=module), alias.name)

    def _bind(self, targets: list[ast.expr], value: Value, frame: Frame, when: When) -> None:
        for target in targets if when.may or when.spared else ():
            if isinstance(target, ast.Tuple | ast.List) and target.elts:
                part = blend([value])
                self._bind(target.elts[:1], first_part(part), frame, when)
                self._bind(target.elts[1:], part, frame, when)
            elif isinstance(target, ast.Name):
                earlier = frame.scope.get(target.id)
                if earlier is None or when.sure == self.versions:
                    frame.scope[target.id] = value
                elif not earlier.function:
                    frame.scope[target.id] = blend([value, earlier])

    def _if(self, node: ast.If, frame: Frame, when: When) -> When:
        test = self.value(node.test, frame, when)
        is_open = bool(when.may - test.truth.true - test.truth.false)
        chosen = when.chosen or (is_open and (test.of_machine or test.of_version))
        inside = replace(when, by_version=when.by_version or test.tests_version, chosen=chosen)
        inside = replace(inside, by_cuda=CUDA in test.texts and isinstance(node.test, ast.Compare))
        branches = (node.body, inside.given(test.truth)), (node.orelse, inside.given(~test.truth))
        marks, ends = [len(frame.events)], []
        for body, there in branches:
            ends.append(self._block(body, frame, there))
            marks.append(len(frame.events))
        # Where each branch starts and ends, among the events of the package's own.
        own = [sum(type(e) is not Foreign for e in frame.events[marks[0] : end]) for end in marks]
        if is_open and len(set(own)) == 3:  # Each branch loads or imports something.
            for index, event in enumerate(frame.events[marks[0] :], marks[0]):
                frame.events[index] = replace(event, when=replace(event.when, chosen=True))
        may = ends[0].may | ends[1].may
        # What follows a `raise` runs whenever the import goes on at all.
        doubts = (there.may for body, there in branches if _leaves(body))
        sure = (when.sure & may).difference(*doubts)
        spared = (when.spared | ends[0].spared | ends[1].spared) - may
        is_way_out = is_open and _leaves([node])
        chosen = when.chosen or (is_way_out and (chosen or own[2] > 0))
        return replace(when, may=may, sure=sure, spared=spared, chosen=chosen)

    def _try(self, node: ast.Try, frame: Frame, when: When) -> When:
        quiet = [one for one in node.handlers if not _leaves(one.body, (ast.Raise,))]
        kinds = _caught([one.type or ast.Name("Exception") for one in quiet])
        # A handler that raises only sometimes leaves it open whether a failure matters.
        is_plain = all(one in quiet or isinstance(one.body[-1], ast.Raise) for one in node.handlers)
        inside = replace(when if is_plain else when.perhaps, caught=when.caught | kinds)
        end = self._block(node.body, frame, inside)
        end = self._block(node.orelse, frame, replace(end.perhaps, caught=when.caught))
        may = end.may
        for handler in node.handlers:
            may |= self._block(
                handler.body, frame, replace(when.perhaps, by_version=False, chosen=True)
            ).may
        leaves = _leaves([node])
        sure = frozenset() if leaves else when.sure & may
        after = replace(when, may=may, sure=sure, chosen=when.chosen or leaves)
        return self._block(node.finalbody, frame, after)

    def _loop(self, node: ast.For | ast.While, frame: Frame, when: When) -> When:
        runs_out = isinstance(node, ast.For) and not _leaves(node.body, (ast.Return, ast.Break))
        if isinstance(node, ast.For):
            self._bind([node.target], blend([self.value(node.iter, frame, when)]), frame, when)
        inside = when if runs_out else replace(when.perhaps, chosen=True)
        self._block(node.body, replace(frame, looping=runs_out or frame.looping), inside)
        self._block(node.orelse, frame, when.perhaps)
        return when.perhaps if _leaves(node.body, (ast.Return,)) else when

    def _raise(self, node: ast.Raise | ast.Assert, frame: Frame, when: When) -> When:
        holds, raised = Truth(false=self.versions), when
        if isinstance(node, ast.Assert):
            test = self.value(node.test, frame, when)
            holds, raised = (
                test.truth,
                replace(when, by_version=when.by_version or test.tests_version),
            )
        raised = raised.given(~holds)
        if (raised.by_version or raised.by_cuda) and raised.may:
            cause = node.exc if isinstance(node, ast.Raise) else None
            kind = IMPORT if _last_name(getattr(cause, "func", cause)) == IMPORT else OTHER
            what = "CUDA version" if raised.by_cuda else "version"
            reason = f"checks torch's {what}, and raises ({self._path(frame)}:{node.lineno})"
            frame.events.append(Refusal(raised, kind, reason))
        return replace(when, may=when.may - holds.false, sure=when.sure - holds.false)


def _last_name(node: ast.AST | None) -> str:
    return str(getattr(node, "id", None) or getattr(node, "attr", ""))


def _caught(types: list[ast.expr]) -> frozenset[str]:
    each = (one for kind in types for one in getattr(kind, "elts", [kind]))
    return frozenset(kind for one in each for kind in _CATCHES.get(_last_name(one), ()))


def _leaves(
    body: list[ast.stmt], by: tuple[type, ...] = (ast.Return, ast.Break, ast.Continue)
) -> bool:
    """Whether some statement in it jumps past the code that follows."""
    pending: list[ast.AST] = [*body]
    while pending:
        node = pending.pop()
        if isinstance(node, by):
            return True
        if not isinstance(node, ast.FunctionDef | ast.ClassDef | ast.expr):
            pending += ast.iter_child_nodes(node)
    return False
