"""Runs every model type of transformers, shrunk, with eager attention, SDPA and ours.

    python every_model.py [TYPE]...

prints a line of JSON for each. A type that eager attention can't run, in any of the small forms and
on any of the inputs that are tried, is `untried`. A language model also generates from a batch that
is padded on the left. Ours runs twice: with masks, and with the calls that a GPU gets whose fast
kernels take none. The three are compared on a CUDA GPU if there is one.
"""

# ruff: noqa: E402
import contextlib
import json
import os
import signal
import sys
import types
import warnings
from unittest import mock

os.environ["HF_HUB_OFFLINE"] = "1"  # Some default configurations would fetch another's.
# timm needs torchvision, but not its compiled operators, which load only beside one build of torch.
sys.modules["torchvision._meta_registrations"] = types.ModuleType("unused")

import feeding
import shrinking
import torch
import transformers
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers.models.auto import modeling_auto

import torchkeel
from torchkeel.transformers import _attention, _plan

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MOST_PARAMETERS = 70e6
# Of the processor's time, for finding a form of one type that runs.
MOST_SECONDS = 10


class TooLong(BaseException):
    pass


def build(make, attention, auto, device=DEVICE):
    torch.manual_seed(0)
    model = auto.from_config(make(), attn_implementation=attention, dtype=torch.float32).eval()
    torch.manual_seed(0)
    # As they start, attention is almost uniform, and may be behind a gate that is shut.
    for weight in model.parameters():
        if weight.is_floating_point() and weight.numel() and weight.std(correction=0) < 0.05:
            if weight.dim() == 2:
                weight.normal_(0, weight.shape[1] ** -0.5)
            elif weight.abs().max() < 1e-3:
                weight.normal_(0, 0.1)
    return model.to(device)


def beside(model, given):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(model.device), given)


def forward(model, given):
    torch.manual_seed(0)
    result = model(**beside(model, given))
    if isinstance(result, dict):
        result = [value for name, value in result.items() if not name.endswith("attentions")]
    found = [
        t for t in tree_leaves(result) if torch.is_tensor(t) and t.is_floating_point() and t.numel()
    ]
    return [t[feeding.REAL] if t.shape[:2] == feeding.REAL.shape else t for t in found]


def generate(model, given):
    options = {"do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    given = beside(model, given)
    return model.generate(**given, **options, max_new_tokens=3, min_new_tokens=3).logits


def agree(found, expected):
    return len(found) == len(expected) and all(
        a.shape == b.shape
        and ((a - b).abs() <= 2e-3 * b.nan_to_num(0, 0, 0).abs().max())[b.isfinite()].all()
        for a, b in zip(found, expected, strict=True)
    )


def prompts(_):
    tokens = torch.randint(3, 20, (2, 12), generator=torch.Generator().manual_seed(0))
    yield {"input_ids": tokens, "attention_mask": feeding.REAL.flip(1).long()}


def runnable(forms, auto, inputs, run, errors):
    """The first form and input that eager attention runs, and its result.

    They are tried on the CPU, where a bad index doesn't end the process's use of the device.
    """
    signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)
    try:
        for make in forms:
            try:
                with torch.device("meta"):
                    assert auto.from_config(make()).num_parameters() < MOST_PARAMETERS, "too large"
                model = build(make, "eager", auto, "cpu")
            except Exception as error:
                errors.append(error)
                continue
            for given in inputs(model):
                try:
                    eager = run(model, given)
                    assert eager, "no output"
                    assert all(t.isfinite().any() for t in eager), "not finite"
                    signal.setitimer(signal.ITIMER_PROF, 0)
                    if DEVICE != "cpu":
                        eager = run(build(make, "eager", auto), given)
                    return make, given, eager
                except Exception as error:
                    errors.append(error)
    except TooLong as error:
        errors.append(error)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return None


def ours(make, auto, run, given, eager):
    try:
        model = build(make, "torchkeel", auto)
        spy = mock.patch.object(_attention, "check_keywords", wraps=_attention.check_keywords)
        with spy as attention, warnings.catch_warnings(record=True) as said:
            warnings.filterwarnings("always", ".*would never call torchkeel")
            same = agree(run(model, given), eager)
        if not attention.called:
            says_so = any("never call torchkeel" in str(each.message) for each in said)
            return {"ours": "differs" if not same else "warns" if says_so else "not called"}
        with mock.patch.object(_plan, "is_fast_with_masks", return_value=False):
            return {"ours": "same" if same and agree(run(model, given), eager) else "differs"}
    except torchkeel.UnsupportedError as error:
        return {"ours": "says so" if "never call" in str(error) else "refused", "why": str(error)}
    except Exception as error:
        return {"ours": "crashed", "why": repr(error)[:200]}


def compare(make, auto, run, given, eager):
    theirs = []
    with contextlib.suppress(Exception):
        theirs = run(build(make, "sdpa", auto), given)
    sdpa, found = agree(theirs, eager), ours(make, auto, run, given, eager)
    if found["ours"] == "differs" and not sdpa:
        with contextlib.suppress(Exception):  # A part may have SDPA where the whole has none.
            theirs = theirs or run(build(make, {"": "eager", "text_config": "sdpa"}, auto), given)
        is_as_sdpa = ours(make, auto, run, given, theirs)["ours"] == "same"
        found = {"ours": "as SDPA"} if is_as_sdpa else found
    if found["ours"] == "differs" and not sdpa:  # Rounding may decide a tie, as in a top-k.
        model = build(make, "eager", auto)
        for weight in model.parameters():
            weight *= 1 + 1e-6 * torch.randn_like(weight)
        found = found if agree(run(model, given), eager) else {"ours": "eager is unstable"}
    return {"inputs": [*given], "sdpa": sdpa, **found}


def outcomes(kind):
    forms, errors, auto = shrinking.configurations(kind), [], transformers.AutoModel
    if kind not in modeling_auto.MODEL_MAPPING_NAMES:
        auto = transformers.AutoModelForCausalLM
    if not (found := runnable(forms, auto, feeding.inputs, forward, errors)):
        yield {"step": "forward", "ours": "untried", "why": repr(errors[:3])[:400]}
        return
    yield {"step": "forward", **compare(found[0], auto, forward, *found[1:])}
    auto = transformers.AutoModelForCausalLM
    if kind in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and (
        found := runnable(found[:1], auto, prompts, generate, errors)
    ):
        yield {"step": "generate", **compare(found[0], auto, generate, *found[1:])}


def _too_long(*_):
    raise TooLong


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False
    torchkeel.transformers.register()
    signal.signal(signal.SIGPROF, _too_long)
    every = modeling_auto.MODEL_MAPPING_NAMES | modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    for kind in sys.argv[1:] or every:
        for outcome in outcomes(kind):
            print(json.dumps({"type": kind, **outcome}), flush=True)
