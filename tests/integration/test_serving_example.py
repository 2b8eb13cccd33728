"""examples/serve_gpt2.py, beside transformers' own generation."""

import runpy

import pytest
import torch
import transformers

from processes import run_python
from projects import REPOSITORY

SCRIPT = REPOSITORY / "examples" / "serve_gpt2.py"
EXAMPLE = runpy.run_path(str(SCRIPT))
Server = EXAMPLE["Server"]


def by_transformers(model, prompts, count):
    options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
    return [model.generate(torch.tensor([p]), **options)[0].tolist() for p in prompts]


@pytest.fixture
def tiny():
    torch.manual_seed(0)
    sizes = {"n_layer": 2, "n_head": 2, "n_embd": 32, "vocab_size": 99, "n_positions": 64}
    config = transformers.GPT2Config(**sizes, initializer_range=0.2, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config).eval()


def test_requests_that_wait_for_pages_and_for_the_budget(tiny):
    prompts = [torch.randint(1, 99, (length,)).tolist() for length in (40, 1, 17, 30, 5)]
    server = Server(tiny, pages=5, budget=12)
    assert server.generate(prompts, 7) == by_transformers(tiny, prompts, 7)
    assert sorted(server.free) == [*range(5)]


@pytest.mark.parametrize("cache", EXAMPLE["CACHES"].values(), ids=str)
def test_a_cache_of_8_bits_changes_the_perplexity_a_little(tiny, cache):
    tokens = torch.randint(1, 99, (1, 64))
    exact = tiny(tokens, labels=tokens).loss.exp().item()
    assert Server(tiny).perplexity(tokens[0].tolist()) == pytest.approx(exact, rel=1e-5)
    scales = EXAMPLE["calibrated"](tiny, tokens[0, :20].tolist(), cache)
    found = Server(tiny, cache=cache, scales=scales).perplexity(tokens[0].tolist())
    assert 1e-5 < abs(found / exact - 1) < 0.05


@pytest.mark.slow
def test_the_pretrained_model_gives_transformers_tokens_in_16_bits():
    name, texts = "openai-community/gpt2", ["The capital of France is", "One, two, three, " * 90]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.GPT2LMHeadModel.from_pretrained(name, dtype=torch.float16)
    expected = by_transformers(model, [*map(tokenizer.encode, texts)], 20)
    done = run_python(SCRIPT, *texts, CUDA_VISIBLE_DEVICES="")
    assert done.stdout == "".join(f"{tokenizer.decode(tokens)}\n" for tokens in expected), (
        done.stderr
    )
