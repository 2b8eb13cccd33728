"""The little that is known of a Python value without running the code, and conditions on it."""

import ast
import operator
import re
from collections.abc import Callable, Iterable, MutableMapping
from dataclasses import dataclass, replace
from typing import Any

from ... import releases
from .events import Truth, Versions

Scope = MutableMapping[str, "Value"]
# Among the strings that went into a value, these stand for the module's own path, and for the
# CUDA version of torch with its minor part.
FILE, CUDA = "<file>", "<cuda>"
_MOST_TEXTS = 256
_VERSION = re.compile(r"(\d{1,3}\.\d{1,3}(?:\.\d{1,3})?)(?:\.?dev\d*|[ab]0|\+\w+)?")
_ORDERS: dict[type, Callable[[Any, Any], bool]] = {
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}


@dataclass(frozen=True)
class Value:
    # The string literals that went into it. An f-string's gaps are `*`.
    texts: frozenset[str] = frozenset()
    # torch's version went into it.
    of_version: bool = False
    # So did something that differs between machines, such as whether there is a GPU.
    of_machine: bool = False
    # It is the outcome of comparing torch's version.
    tests_version: bool = False
    # The string that it is, if that is known.
    exactly: str | None = None
    truth: Truth = Truth()  # noqa: RUF009
    # What it was imported as, such as `torch.ops`.
    dotted: str = ""
    # Of the package's own classes and their instances, the members. Of its functions, the code,
    # the scope that it was defined in, and the instance that it is bound to.
    scope: Scope | None = None
    function: ast.FunctionDef | None = None
    instance: "Value | None" = None


UNKNOWN = Value()


def of_text(text: str) -> Value:
    return Value(frozenset([text]), exactly=text) if len(text) < 200 else UNKNOWN


def blend(values: Iterable[Value]) -> Value:
    """A value that is made from `values`, or is one of them."""
    listed = list(values)
    texts = frozenset().union(*(value.texts for value in listed))
    if len(texts) > _MOST_TEXTS:
        texts = frozenset(sorted(texts)[:_MOST_TEXTS])
    return Value(
        texts,
        of_version=any(value.of_version for value in listed),
        of_machine=any(value.of_machine for value in listed),
        tests_version=any(value.tests_version for value in listed),
    )


def first_part(value: Value) -> Value:
    return replace(blend([value]), texts=value.texts - {CUDA})


def known(fact: bool, versions: Versions) -> Truth:
    return Truth(true=versions) if fact else Truth(false=versions)


def compare(left: Value, relation: ast.cmpop, right: Value, versions: Versions) -> Truth:
    """Decides tests of the platform, and of torch's version against a literal one."""
    test = _ORDERS.get(type(relation))
    if left.exactly is not None and right.exactly is not None:
        if isinstance(relation, ast.Eq | ast.NotEq) and test:
            return known(test(left.exactly, right.exactly), versions)
        if isinstance(relation, ast.In | ast.NotIn):
            return known((left.exactly in right.exactly) == isinstance(relation, ast.In), versions)
    ours, theirs = (left, right) if left.of_version else (right, left)
    literals = [found[1] for text in theirs.texts if (found := _VERSION.fullmatch(text))]
    if not test or not ours.of_version or theirs.of_version or len(literals) != 1:
        return Truth()
    literal = releases.order(literals[0])

    def outcomes(version: str) -> set[bool]:
        """The code may have cut either side down to the minor release."""
        own = tuple(map(int, re.findall(r"\d+", version)[:3]))
        pairs = [(own, (*literal, 0)[:3]), (own[:2], literal[:2])]
        return {test(*(pair if ours is left else pair[::-1])) for pair in pairs}

    return Truth(
        frozenset(version for version in versions if outcomes(version) == {True}),
        frozenset(version for version in versions if outcomes(version) == {False}),
    )
