"""Has a model say so if it asks for torchkeel, yet has no layer that would call it.

transformers accepts any registered name for any model, and has no hook for a check. So this wraps
`post_init`, with which every model's constructor ends. A model doesn't know there whether it is
part of a larger one, which may well call torchkeel elsewhere. The refusal therefore waits for the
first call, and a larger model withdraws those of its parts. A model that runs with SDPA only warns.
"""

import functools
import inspect
import sys
import warnings
from typing import Any

from torch.compiler import is_compiling
from torch.nn import Module

from .._core.native import UnsupportedError
from . import _quirks

_INTERFACE = frozenset({"ALL_ATTENTION_FUNCTIONS", "AttentionInterface"})


def watch(base: Any) -> None:
    """Has every subclass of `base` checked once it is built."""
    original, choose = base.post_init, base.get_correct_attn_implementation
    if getattr(original, "checks_for_torchkeel", False):
        return

    @functools.wraps(original)
    def post_init(self: Any) -> None:
        original(self)
        if getattr(self.config, "_attn_implementation", None) == "torchkeel":
            _quirks.adapt(self)
            _decide(self, _refuse_attention, any(map(_calls_attention, _classes(self))))
        if getattr(self.config, "_experts_implementation", None) == "torchkeel":
            layers = [part for name, part in self.named_modules() if name.endswith("experts")]
            calls = any(hasattr(part, "is_transposed") for part in self.modules())
            _decide(self, _refuse_experts, calls or not layers)

    @functools.wraps(choose)
    def get_correct_attn_implementation(self: Any, *args: Any, **options: Any) -> Any:
        name = choose(self, *args, **options)
        if name == "torchkeel":
            _enter_in_tables(type(self))
        return name

    vars(post_init)["checks_for_torchkeel"] = True
    base.post_init = post_init
    base.get_correct_attn_implementation = get_correct_attn_implementation


def _enter_in_tables(kind: type) -> None:
    """Some layers are chosen from a table by the attention's name. They keep their usual class."""
    for base in kind.__mro__:
        for name, table in getattr(sys.modules.get(base.__module__), "__dict__", {}).items():
            if name.endswith("ATTENTION_CLASSES") and "eager" in table:
                table.setdefault("torchkeel", table.get("sdpa", table["eager"]))


def _classes(model: Module) -> set[type]:
    return {base for part in model.modules() for base in type(part).__mro__}


def _calls_attention(kind: type) -> bool:
    """transformers' own layers name the interface in a method. Others need only import it."""
    if not kind.__module__.startswith("transformers."):
        return not _INTERFACE.isdisjoint(getattr(sys.modules.get(kind.__module__), "__dict__", ()))
    if not kind.__module__.startswith("transformers.models."):
        return False
    methods = [inspect.unwrap(value) for value in vars(kind).values() if inspect.isfunction(value)]
    return any(not _INTERFACE.isdisjoint(method.__code__.co_names) for method in methods)


def _decide(model: Module, refusal: Any, is_used: bool) -> None:
    if not is_used:
        model.register_forward_pre_hook(refusal)
        return
    for part in model.modules():
        for key in [key for key, hook in part._forward_pre_hooks.items() if hook is refusal]:
            del part._forward_pre_hooks[key]


def _refuse_attention(model: Any, _: object) -> None:
    if model.config._attn_implementation != "torchkeel":
        return
    cause = (
        f"{type(model).__name__} would never call torchkeel: any attention that it has is "
        "outside the attention interface."
    )
    if not model._supports_sdpa:
        raise UnsupportedError(f'{cause} Load it with attn_implementation="eager".')
    if not is_compiling():  # which can't warn
        remedy = 'Load it with attn_implementation="sdpa", and call torchkeel.enable().'
        warnings.warn(f"{cause} It keeps its own. {remedy}", stacklevel=2)


def _refuse_experts(model: Any, _: object) -> None:
    if model.config._experts_implementation == "torchkeel":
        raise UnsupportedError(
            f"{type(model).__name__} would never call torchkeel's experts: its own are outside "
            'the experts interface. Load it with experts_implementation="eager".'
        )
