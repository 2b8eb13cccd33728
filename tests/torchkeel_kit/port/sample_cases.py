"""Prints, as JSON, what each of many uses of the installed `sample` gives or raises."""

import copy
import gc
import json
import pickle
import threading
import warnings
import weakref
from functools import partial

import numpy as np
import sample
import torch
from torch import tensor

C, ops = sample._C, torch.ops.sample


def matrix(dtype=torch.float32):
    return torch.arange(6).view(2, 3).to(dtype)


def with_gradients(function, *values):
    inputs = [tensor(value, requires_grad=True) for value in values]
    result = function(*inputs)
    first = torch.autograd.grad(result.sum(), inputs, create_graph=True)
    second = torch.autograd.grad(first[0].sum(), inputs[0]) if first[0].requires_grad else None
    return result, first, second


def compiled_write(write):
    def work(x):
        y = x + 1
        write(y)
        return y + 1

    return torch.compile(work, backend="aot_eager")(torch.ones(2))


def scripted_write():
    source = "def f(x):\n  y = x + 1\n  torch.ops.sample.fill_inferred(y, 5.0)\n  return y + 1\n"
    function = torch.jit.CompilationUnit(source).f
    return [function(torch.ones(1)) for _ in range(3)]


def version_after(write):
    write(x := torch.ones(1))
    return x, x._version


def stale_saved_tensor():
    x = torch.ones(1, requires_grad=True) * 1
    result = ops.power(x, 2, None)[0]
    x.add_(1)
    result.backward()


def lifetime_of_a_blob():
    view = C.borrowed()[0]
    gc.collect()
    before = C.freed(), view.clone()
    del view
    return before, C.freed()


def lifetime_of_a_member():
    centre = C.Square(2).centre
    centre.x = 5
    before = C.Shape.alive(), centre.x
    del centre
    return before, C.Shape.alive()


def survivors():
    """Whether any tensor that went in or came out is still alive."""
    x = torch.ones(2, 3, requires_grad=True)
    made = [x, *C.arithmetic(x, x), *C.operators(x.detach()), *C.indexing(x.detach())]
    made += [*ops.power(x, 2, x[0, 0]), ops.shift(x), ops.negate(x), C.rest(1, x, a=x)[1][0]]
    made[-5].sum().backward()
    C.describe(x), outcome(lambda x=x: C.fail("operator", x))
    watched = [weakref.ref(each) for one in made for each in (one, one.untyped_storage())]
    del x, made
    gc.collect()
    return [place for place, one in enumerate(watched) if one() is not None]


def from_many_threads():
    work = [threading.Thread(target=lambda: [C.count(matrix()) for _ in range(300)]) for _ in "abc"]
    for step in (threading.Thread.start, threading.Thread.join):
        [*map(step, work)]
    return C.count(matrix())


def under(mode, work):
    with mode:
        return work()


class Watching(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        raise AssertionError(function)


class Sub(C.Square):
    def __init__(self):
        super().__init__(4)
        self.own = 1


def change_member():
    square = C.Square(1)
    square.centre.x = 9
    return square.centre.x, square.grow(1) is square, square.side, len(square)


X = matrix()
FAILURES = "check value index type error range invalid key own operator dimension pointer accessor"
CASES = {
    "doc": lambda: (C.__doc__, C.greeting, C.row_sums.__name__, "Sums each" in C.row_sums.__doc__),
    **{
        f"dispatch {dtype}": lambda dtype=dtype: C.row_sums(matrix(dtype).t())
        for dtype in (torch.uint8, torch.int64, torch.bfloat16, torch.float64, torch.bool)
    },
    "arithmetic": lambda: C.arithmetic(X, X.flip(0) + 1),
    "integer arithmetic": lambda: C.arithmetic(matrix(torch.int32), tensor(2, dtype=torch.int32)),
    **{
        f"numbers {dtype} {rank}": partial(C.with_numbers, matrix(dtype)[(1, 2)[rank:]])
        for dtype in (torch.uint8, torch.int32, torch.half, torch.bfloat16, torch.float32)
        for rank in (0, 2)
    },
    "factories": lambda: C.factories(X),
    "operators": lambda: C.operators(X),
    "operators' gradients": lambda: with_gradients(
        lambda x: C.operators(x.detach())[2] * C.arithmetic(x, x)[3], X.tolist()
    ),
    "indexing": lambda: C.indexing(X),
    "describe": lambda: [*map(C.describe, (X, X.t()[1:], tensor(1), torch.nn.Parameter(X.half())))],
    "channels last": lambda: C.describe(
        torch.ones(2, 3, 4, 5).to(memory_format=torch.channels_last)
    ),
    **{
        f"fail {how}": lambda how=how: C.fail(how, X)
        for how in (*FAILURES.split(), "scalar operator", "select", "worker")
    },
    "threads": lambda: C.in_threads(matrix()),
    "threads with the GIL": lambda: C.in_threads_with_gil(matrix()),
    "one thread at a time": from_many_threads,
    "blob": lifetime_of_a_blob,
    "nothing leaks": survivors,
    "identity": lambda: (C.same(X) is X, type(C.same(torch.nn.Parameter(X))), C.undefined()),
    "items": lambda: [C.items(tensor(value)) for value in (2.5, 0, True, [7])],
    "item too large": lambda: C.items(tensor(2**40)),
    "no grad": lambda: C.without_grad(torch.ones(1, requires_grad=True)),
    "generator": lambda: (
        C.random(torch.Generator().manual_seed(1)),
        torch.manual_seed(2) and C.random(None),
    ),
    "function mode": lambda: under(
        Watching(), lambda: (C.arithmetic(X, X), C.indexing(X), C.describe(X))
    ),
    "autocast": lambda: under(torch.autocast("cpu"), lambda: C.operators(X)[10]),
    "inference mode": lambda: under(torch.inference_mode(), lambda: ops.power(X * 1, 2, None)),
    "defaults": lambda: (C.keywords(1), C.keywords(c="é", a=2, d=1), C.keywords(True, 2, b"x")),
    "numpy's numbers": lambda: C.keywords(np.int32(3), np.float32(0.5), d=np.True_),
    "tensors as numbers": lambda: C.keywords(tensor(3), tensor(0.5)),
    "float for int": lambda: C.keywords(1.0),
    "keyword twice": lambda: C.keywords(1, a=1),
    "keyword unknown": lambda: C.keywords(1, e=1),
    "keyword only": lambda: C.keywords(1, 2, None, True),
    "too few": lambda: C.keywords(),
    "none for tensor": lambda: C.same(None),
    "rest": lambda: (C.rest(1), C.rest(1, 2, 3, a=4)),
    "overloads": lambda: [C.which(value) for value in (1.5, X, tensor(1), np.float32(1))],
    "byte": lambda: C.byte(255),
    "byte too large": lambda: C.byte(256),
    "byte negative": lambda: C.byte(-1),
    "flags": lambda: [C.flag(value) for value in (None, 0, 2.5)],
    "text for flag": lambda: C.flag("yes"),
    "strict": lambda: C.strict(np.float32(1)),
    "sizes": lambda: (C.sizes(X.shape), C.sizes([])),
    "nested": lambda: C.nested({"a": ((1, 2), [3, 4.5])}),
    "text for list": lambda: C.nested({"a": "b"}),
    "optional": lambda: (C.optional(None, (1, 1)), C.optional(X, [1, 2])),
    "array too long": lambda: C.optional(None, (1, 2, 3)),
    "kinds": lambda: C.kinds(torch.bfloat16, torch.device("cuda", 1)),
    "bytes": lambda: C.bytes("é"),
    "callback": lambda: C.call(lambda n: C.byte(n) * 10),
    "callback raises": lambda: C.call(lambda n: {}[n]),
    "objects": lambda: (C.objects(given := {"a": 1, "b": 2}), given),
    "numpy": lambda: (C.array(np.arange(6.0)[::2]), C.array([1, 2])),
    "submodule": lambda: (C.inner.one(), C.inner.__name__),
    "enum": lambda: (
        C.colour(),
        str(C.Colour.RED),
        C.colour().name,
        int(C.Colour(5)),
        C.Colour.__members__,
    ),
    "enum compares": lambda: (
        C.colour() == C.Colour.GREEN,
        C.colour() == 5,
        C.ONE == 1,
        C.ONE | C.TWO,
        C.ONE < C.TWO,
        C.ONE != C.TWO,
    ),
    "enum as key": lambda: {C.Colour.GREEN: 1}[pickle.loads(pickle.dumps(C.colour()))],
    "int for enum": lambda: C.colour(5),
    "class": lambda: (C.Square(2).area(), C.Square("abc").area(), C.Square, C.area_of(None)),
    "members": change_member,
    "member's lifetime": lifetime_of_a_member,
    "read only": lambda: setattr(C.Point(1), "y", 2),
    "new attribute": lambda: setattr(C.Point(1), "z", 2),
    "copy": lambda: copy.deepcopy(C.Point(y=2, x=1)).y,
    "no constructor": lambda: C.Shape(),
    "downcast": lambda: (type(C.make_shape()), C.area_of(C.make_shape())),
    "subclass": lambda: (C.area_of(Sub()), Sub().own),
    "wrong class": lambda: C.area_of(C.Point(1)),
    "schemas": lambda: [
        (op.default._schema, [tag.name for tag in op.default.tags])
        for op in (ops.power, ops.triple, ops.fill, ops.fill_inferred, ops.mixed, ops.doubled)
    ],
    "mixed": lambda: (
        ops.mixed([1, 2], "é", None, [X], torch.half),
        ops.mixed([1], "a", 2, [], torch.int),
    ),
    "operator's check": lambda: ops.mixed([], "a", None, [], torch.half),
    "operator's value": lambda: ops.mixed([1], "", None, [], torch.half),
    "scalar": lambda: (ops.shift(X), ops.shift(matrix(torch.int64), 2.5, twice=True)),
    "dict": lambda: ops.doubled({"b": X, "a": X[0]}),
    "no kernel": lambda: ops.negate(X.to_sparse()),
    "function": lambda: with_gradients(lambda x: ops.power(x, 3, None)[0], [1.0, 2.0]),
    "function's optional": lambda: with_gradients(lambda x, s: ops.power(x, 2, s)[0], [3.0], 2.0),
    "function's constant": lambda: ops.power(torch.ones(1, requires_grad=True), 2, None),
    "function in place": lambda: with_gradients(lambda x: ops.triple(x * 1), [1.0]),
    "function's version": lambda: version_after(ops.triple),
    "function on a leaf": lambda: ops.triple(torch.ones(1, requires_grad=True)),
    "stale saved tensor": stale_saved_tensor,
    "redispatch": lambda: (ops.negate(X), with_gradients(ops.negate, [1.0])),
    "compiled binding": lambda: compiled_write(C.double_in_place),
    "compiled operator": lambda: compiled_write(ops.fill),
    "compiled inferred": lambda: compiled_write(lambda y: ops.fill_inferred(y, 4.0)),
    "scripted": scripted_write,
}


def plain(value):
    if isinstance(value, torch.Tensor):
        return f"{value.tolist()} {value.dtype} {value.stride()} grad={value.requires_grad}"
    if isinstance(value, list | tuple):
        return [type(value).__name__, *map(plain, value)]
    return {k: plain(v) for k, v in value.items()} if isinstance(value, dict) else repr(value)


def outcome(case):
    try:
        return {"gives": plain(case())}
    except Exception as error:
        return {"raises": type(error).__name__, "text": str(error).partition("\n")[0]}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(2)
    print(json.dumps({name: outcome(case) for name, case in CASES.items()}))
