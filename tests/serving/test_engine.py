"""`Engine` on real models, against each model's plain call on a whole text."""

import concurrent.futures
import dataclasses
import gc
import random
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jax_ssm import models
from jax_ssm.serving import Engine, Sampling, _memory, _sizing
from jax_ssm.serving._runner import Runner
from tests.models.families import CONFIGS, VOCABULARY, random_model, random_tokens
from tests.support.compilation import compilations
from tests.support.layers import randomize_adapters

LENGTH = 96
# Room for little more than one request of the greatest length. Engines of the same sizes share their programs.
SIZES = {"max_requests": 4, "max_length": LENGTH, "cache_tokens": 128, "step_tokens": 32}
call = jax.jit(models.CausalLM.__call__)


@pytest.fixture(scope="module")
def model():
    return random_model("bamba")


@pytest.fixture(autouse=True)
def few_programs_of_several_steps(monkeypatch):
    """One program for decoding, which takes several steps in a call, as it does on a GPU."""

    def shapes(costs, seats, step_tokens):
        return _sizing.Shape(seats, 0, seats, 3), _sizing.Shape(seats, min(seats, 32), step_tokens)

    monkeypatch.setattr(_sizing, "_shapes", shapes)


@pytest.fixture
def engine(model):
    return Engine(model, **SIZES)


def text(length, seed=0):
    return random_tokens(length, seed=seed).tolist()


def log_probabilities(model, tokens):
    """Of each token's successors."""
    logits = np.asarray(call(model, np.pad(tokens, (0, LENGTH - len(tokens)))[None]), float)[0, : len(tokens)]
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def assert_greedy(model, prompt, answer):
    assert answer == log_probabilities(model, prompt + answer).argmax(axis=1)[len(prompt) - 1 : -1].tolist()


def assert_nothing_is_held(engine):
    memory = engine._loop.scheduler.memory
    assert not engine.busy
    assert all(pool.available == pool.size for pool in (memory.seats, memory.slots, memory.pages))


def greedy(count, **options):
    return Sampling(max_new_tokens=count, eos_id=(), **options)


def drain(engine):
    outputs = []
    while engine.busy:
        outputs += engine.step()
    return outputs


def run_mix(model, requests, seed=0):
    """Checks a random mix of arrivals, cancellations and shared prefixes in a pool that is too small for it."""
    engine, rng = Engine(model, **SIZES), random.Random(seed)
    kinds = [{}, {}, {"temperature": 1.0, "top_p": 0.9}, {"repetition_penalty": 1.5, "frequency_penalty": 0.5}]
    asked, outputs = {}, []
    for i in range(requests):
        prompt = text(50, rng.randrange(2))[: rng.choice([0, 20, 37])] + text(rng.choice([1, 5, 12]), 10 + i)
        sampling = greedy(rng.choice([1, 9, 44]), seed=i, prompt_logprobs=i % 5 == 4, **rng.choice(kinds))
        asked[engine.submit(prompt, sampling)] = prompt, sampling
        for _ in range(rng.choice([0, 0, 1, 4])):
            outputs += engine.step()
        if i % 6 == 5:
            engine.cancel(rng.choice(list(engine._loop.answers or [0])))
    outputs += drain(engine)
    assert_nothing_is_held(engine)
    assert engine.stats().preemptions or not engine._loop.scheduler.sizes.pages
    assert any(output.cached_tokens for output in outputs)
    assert any(output.finish_reason == "cancelled" for output in outputs)

    for id, (prompt, sampling) in asked.items():
        own = [output for output in outputs if output.id == id]
        assert [bool(output.finish_reason) for output in own] == [False] * (len(own) - 1) + [True]
        got = [token for output in own for token in output.tokens]
        engine.release()
        (want,) = engine.generate([prompt], sampling)
        assert got == (want.tokens[: len(got)] if own[-1].finish_reason == "cancelled" else want.tokens)
        if got and sampling.prompt_logprobs:
            np.testing.assert_allclose(own[0].prompt_logprobs[1:], want.prompt_logprobs[1:], atol=1e-4)
        if (sampling.temperature, sampling.repetition_penalty) == (0, 1):
            assert_greedy(model, prompt, want.tokens)


def test_a_random_mix_gives_each_request_what_it_gets_alone(model):
    run_mix(model, 60)


@pytest.mark.parametrize("family", ["mamba", "qwen3_5_text", "lfm3"])
def test_each_kind_of_layer(family):
    run_mix(random_model(family), 24)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["bamba", "jamba", "qwen3_5_text"])
def test_a_random_mix_on_the_kernels(family, cuda):
    run_mix(random_model(family, implementation=cuda), 24)


def test_states_that_are_written_less_often_are_whole_when_they_are_shared(cuda):
    model, plain = (
        random_model("mamba2", {"state_size": 8, "num_hidden_layers": 1}, implementation=each) for each in (cuda, "xla")
    )
    engine = Engine(model, max_requests=9, max_length=LENGTH, step_tokens=64)
    prompts = [text(size, size) for size in (12, 13, 14, 15)]
    for cached in 0, 16:  # the second turns start from states that were left in the middle of a call
        outputs = engine.generate(prompts, [greedy(count) for count in (8, 9, 7, 6)])
        for prompt, output in zip(prompts, outputs, strict=True):
            assert output.cached_tokens == cached
            assert_greedy(plain, prompt, output.tokens)
            prompt += output.tokens


def test_log_probabilities(model, engine):
    prompt, asked = text(50), greedy(7, logprobs=3, prompt_logprobs=True, temperature=2.0, seed=0)
    engine.generate([prompt] * 3, greedy(1))
    (got, short, single, plain) = engine.generate(
        [prompt, prompt, [4], prompt], [asked, *[greedy(0, prompt_logprobs=True)] * 2, greedy(1)]
    )
    whole = prompt + got.tokens
    want = log_probabilities(model, whole)[:-1]
    assert (got.prompt_logprobs[0], got.prompt_top_logprobs[0]) == (None, None)
    own, tops = got.prompt_logprobs[1:] + got.logprobs, got.prompt_top_logprobs[1:] + got.top_logprobs
    np.testing.assert_allclose(own, want[np.arange(56), whole[1:]], atol=1e-4)
    assert [list(top) for top in tops] == np.argsort(-want)[:, :3].tolist()
    np.testing.assert_allclose([list(top.values()) for top in tops], -np.sort(-want)[:, :3], atol=1e-4)
    assert all(top.get(token, value) == value for token, value, top in zip(whole[1:], own, tops, strict=True))

    np.testing.assert_allclose(short.prompt_logprobs[1:], own[:49], atol=1e-4)
    assert (short.tokens, short.finish_reason, short.prompt_top_logprobs, short.logprobs) == ([], "length", None, None)
    assert (single.prompt_logprobs, plain.prompt_logprobs) == ([None], None)
    assert (got.cached_tokens, short.cached_tokens, plain.cached_tokens) == (0, 0, 48)


def test_how_requests_end(engine):
    (whole,) = engine.generate([text(80)], Sampling(eos_id=(), temperature=1.0, seed=1))
    assert (len(whole.tokens), whole.finish_reason, whole.text) == (LENGTH - 80, "length", "")
    end = whole.tokens[5]
    (cut,) = engine.generate([text(80)], Sampling(eos_id=end, temperature=1.0, seed=1))
    assert (cut.tokens, cut.finish_reason) == (whole.tokens[: whole.tokens.index(end) + 1], "stop")

    id = engine.submit([1], greedy(50))
    engine.cancel(id)
    assert engine.busy
    assert [(output.id, output.tokens, output.finish_reason) for output in engine.step()] == [(id, [], "cancelled")]
    engine.cancel(id)
    assert engine.step() == []


def test_text(model):
    from tokenizers import Tokenizer, pre_tokenizers
    from tokenizers.models import WordLevel
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(WordLevel({f"w{i}.": i for i in range(VOCABULARY)}, "w0."))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{{ greeting }} {{ messages[0].content }}"
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template)
    engine, sampling = Engine(model, tokenizer=tokenizer, **SIZES), greedy(9, temperature=3.0, seed=0)
    prompts = [[3, 4], "w3. w4.", [{"role": "user", "content": "w4."}]]
    whole, *others = engine.generate(prompts, [sampling] * 3, chat_template_kwargs={"greeting": "w3."})
    assert [each.text for each in others] == [whole.text] * 2 == ["".join(f" w{i}." for i in whole.tokens)] * 2

    stop = f"{whole.tokens[4]}. w{whole.tokens[5]}"
    engine.submit([3, 4], dataclasses.replace(sampling, stop=stop))
    pieces = drain(engine)
    assert ("".join(each.text for each in pieces), pieces[-1].finish_reason) == (whole.text.split(stop)[0], "stop")

    tokenizer.eos_token = f"w{whole.tokens[0]}."
    (ended,) = Engine(model, tokenizer=tokenizer, **SIZES).generate(
        [[3, 4]], dataclasses.replace(sampling, eos_id=None)
    )
    assert (ended.tokens, ended.finish_reason) == (whole.tokens[:1], "stop")


def test_seeds(engine):
    def answers(sampling):
        return [tuple(output.tokens) for output in engine.generate([[1]] * 3, sampling)]

    seeded = greedy(12, temperature=2.0, seed=7)
    assert len(set(answers(seeded))) == 3
    assert answers([seeded] * 3) == answers(seeded)[:1] * 3
    assert len(set(answers([dataclasses.replace(seeded, seed=None)] * 3))) == 3
    engine.submit([1], seeded, index=2)
    assert tuple(token for output in drain(engine) for token in output.tokens) == answers(seeded)[2]


def test_generate_leaves_the_outputs_of_other_requests_for_step(model, engine):
    id = engine.submit([3], greedy(4))
    engine.generate([[5]], greedy(20))
    (output,) = drain(engine)
    assert (output.id, len(output.tokens)) == (id, 4)


def test_a_nan_ends_one_request_and_reaches_no_other(model):
    broken, shared = nnx.clone(model), [token or 1 for token in text(20)]
    broken.embed.embedding.set_value(model.embed.embedding[...].at[0].set(jnp.nan))
    engine = Engine(broken, **SIZES)
    outputs = engine.generate([[*shared, 0], [*shared, 0, 1], [*shared, 2]], greedy(1, logprobs=0))
    assert [(len(each.tokens), each.finish_reason) for each in outputs] == [(0, "error"), (0, "error"), (1, "length")]
    assert_greedy(model, [*shared, 2], outputs[2].tokens)
    assert_nothing_is_held(engine)


def test_requests_survive_an_interrupted_step(model, engine, monkeypatch):
    engine.submit(text(40), greedy(20))
    outputs = [output for _ in range(4) for output in engine.step()]

    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Runner, "run", interrupt)
        with pytest.raises(KeyboardInterrupt):
            engine.generate([[1]], greedy(3))
    answer = [token for output in outputs + drain(engine) for token in output.tokens]
    assert len(answer) == 20
    assert_greedy(model, text(40), answer)


def test_set_weights_copies_casts_and_folds_adapters(model, engine):
    engine.generate([text(40)] * 3, greedy(5))
    trained = jax.tree.map(lambda x: jax.device_put(np.asarray(x) * np.float32(1.25)), model)
    trained.norm.scale.set_value(trained.norm.scale[...].astype(jnp.bfloat16))
    models.add_lora(trained, rank=2, targets="layers.1.mlp.out_proj", rngs=nnx.Rngs(0))
    randomize_adapters(trained)
    merged = nnx.clone(trained)
    models.merge_lora(merged)
    merged = jax.tree.map(lambda x: np.array(x, np.float32), merged)

    engine.set_weights(trained)
    assert trained.layers[1].mlp.out_proj.lora_a.shape == (24, 2)
    for x in jax.tree.leaves(trained):
        x.delete()
    with compilations() as compiled:
        (output,) = engine.generate([text(40)], greedy(20))
    assert (compiled, output.cached_tokens) == ([], 0)
    assert_greedy(merged, text(40), output.tokens)
    assert output.tokens != Engine(model, **SIZES).generate([text(40)], greedy(20))[0].tokens


def test_weights_that_were_donated_must_be_set_again(model):
    own = jax.tree.map(lambda x: jax.device_put(np.array(x)), model)
    engine = Engine(own, **SIZES)
    own.norm.scale.get_value().delete()
    with pytest.raises(RuntimeError, match=r"donated or deleted\. Call set_weights"):
        engine.submit([1], greedy(1))
    engine.set_weights(model)
    assert_greedy(model, [1], engine.generate([[1]], greedy(3))[0].tokens)


@pytest.mark.parametrize(
    ("changes", "message"), [({"intermediate_size": 8}, r"mlp.*of shape \(8,\)"), ({"rms_norm_eps": 0.5}, "is 0.5")]
)
def test_set_weights_refuses_another_architecture(engine, changes, message):
    shapes = nnx.eval_shape(lambda: models.CausalLM(CONFIGS["bamba"] | changes, rngs=nnx.Rngs(0)))
    with pytest.raises(ValueError, match=f"another architecture: .*{message}"):
        engine.set_weights(jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes))


def live_bytes():
    gc.collect()
    return sum(x.nbytes for x in jax.live_arrays())


def test_release_frees_the_pools_until_the_next_request(model, engine):
    before = live_bytes()
    want = engine.generate([text(40)], greedy(9))[0].tokens
    assert live_bytes() > before
    engine.submit([1], greedy(1))
    for refused in engine.release, lambda: engine.set_weights(model):
        with pytest.raises(RuntimeError, match="the engine is busy"):
            refused()
    drain(engine)
    engine.release()
    assert live_bytes() <= before
    assert engine.generate([text(40)], greedy(9))[0].tokens == want


def test_ten_thousand_requests_leave_memory_flat(model, monkeypatch):
    monkeypatch.setattr(_memory, "_MOST_SEEN", 200)
    engine, rng = (
        Engine(model, max_requests=32, max_length=32, cache_tokens=1024, step_tokens=64),
        np.random.default_rng(0),
    )

    sampling = greedy(1), greedy(2)

    def serve(count, long_every):
        for _ in range(count // 250):
            prompts = [rng.integers(VOCABULARY, size=1 if i % long_every else 17) for i in range(250)]
            ids = [engine.submit(prompt, sampling[len(prompt) > 1]) for prompt in prompts]
            engine.step()
            engine.cancel(ids[0])
            drain(engine)
        assert_nothing_is_held(engine)
        (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()  # they slowly fill with names
        return live_bytes(), sys.getallocatedblocks()

    on_device, on_host = serve(250, 1)  # which fills the prefix cache
    later = serve(10_000, 25)
    assert later[0] == on_device
    assert later[1] - on_host < 500


def test_after_warm_up_nothing_compiles_on_any_thread(monkeypatch):
    monkeypatch.undo()
    model = random_model("bamba", {"num_hidden_layers": 1, "attn_layer_indices": [0]})
    engine = Engine(model, max_requests=2, max_length=LENGTH)
    engine.warm_up()
    prompts = [text(size) for size in (40, 40, 1, 90, 90, 40)]
    samplings = [greedy(i + 1, logprobs=20, presence_penalty=i % 2, prompt_logprobs=i in (3, 4)) for i in range(6)]
    with compilations() as compiled, concurrent.futures.ThreadPoolExecutor(1) as thread:
        outputs = thread.submit(engine.generate, prompts, samplings).result()
    assert (compiled, outputs[5].cached_tokens) == ([], 32)
    assert_greedy(model, prompts[4], outputs[4].tokens)


@pytest.mark.parametrize(
    ("prompt", "sampling", "message"),
    [
        ([], greedy(1), "prompt is empty"),
        ([VOCABULARY], greedy(1), "prompt has token 40"),
        ([[1], [2, 3]], greedy(1), "Pass a list of token ids"),
        ("text", greedy(1), "prompt is text, but the engine has no tokenizer"),
        ([1], greedy(1, stop="."), "stop lists strings, but the engine has no tokenizer"),
        ([1], {"max_new_tokens": 1}, "sampling is a dict"),
        ([1], greedy(LENGTH), "prompt has 1 tokens and max_new_tokens is 96, but max_length is 96"),
        ([1] * LENGTH, Sampling(), "prompt has 96 tokens and needs room for an answer"),
    ],
)
def test_a_bad_request_leaves_nothing_behind(engine, prompt, sampling, message):
    with pytest.raises((ValueError, TypeError), match=f"Engine.submit: .*{message}"):
        engine.submit(prompt, sampling)
    with pytest.raises((ValueError, TypeError), match=r"Engine\.generate: "):
        engine.generate([[1], prompt], [greedy(1), sampling])
    assert not engine.busy


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_requests": 0}, "max_requests is 0"),
        ({"step_tokens": 10**9}, "step_tokens is 1000000000, but must be at most"),
        ({"max_length": 1.5}, "max_length is 1.5"),
        ({"tokenizer": "gpt2"}, "tokenizer is a str"),
        ({"max_length": 2**29, "max_requests": 2**14}, "GiB of memory. Lower max_requests or max_length"),
    ],
)
def test_bad_sizes(model, options, message):
    with pytest.raises((ValueError, TypeError), match=f"Engine: .*{message}"):
        Engine(model, **options)


def test_the_defaults_follow_the_pool_and_the_memory(model, monkeypatch):
    def limits(memory, **options):
        monkeypatch.setattr(_sizing, "device_memory", lambda device: memory)
        engine = Engine(model, **options)
        return engine.max_requests, engine.max_length

    assert limits(2**33) == limits(np.inf) == (8, 2**14)
    assert limits(2**33, max_length=1000, cache_tokens=64, step_tokens=4) == (4, 64)
    assert limits(2**20) == (1, 1024)
