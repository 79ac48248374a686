"""The commands, with the real engine."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub
import jax
import openai
import pytest
import transformers

from jax_ssm import models
from jax_ssm._command import checkpoint, main
from jax_ssm._core.checks import Arguments
from jax_ssm.models._generate import engine_for
from tests.server.scripted import HELLO, fetch, local_client

CHECKPOINT = str(Path(__file__).parents[1] / "stored" / "checkpoint")


def test_serve_compiles_nothing_once_ready_and_finishes_its_requests_on_sigterm(tmp_path):
    folder = str(shutil.copytree(CHECKPOINT, tmp_path / "model"))
    Path(folder, "generation_config.json").write_text(json.dumps({"do_sample": False}))
    environment = os.environ | {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
        "JAX_LOG_COMPILES": "1",
        "JAX_NUM_CPU_DEVICES": "2",
        "JAX_PLATFORMS": "cpu",
        "JAX_SSM_API_KEY": "key",
    }
    options = ["--port", "0", "--max-length", "512", "--max-requests", "1", "--tensor-parallel", "2"]
    command = [sys.executable, "-m", "jax_ssm", "serve", folder, *options]
    with (
        subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process,
        ThreadPoolExecutor() as pool,
    ):
        try:
            before = ""
            while not (ready := re.search(r"Ready at (http://127\.0\.0\.1:\d+/v1)", line := process.stderr.readline())):
                assert line, before
                before += line
            after = pool.submit(process.stderr.read)
            with local_client(ready[1]) as client:
                use_every_feature(client, folder)
                stream = client.completions.create(
                    model=folder, prompt="a", max_tokens=400, n=2, stream=True, extra_body={"ignore_eos": True}
                )
                process.send_signal(signal.SIGTERM)
                assert [chunk.choices[0].finish_reason for chunk in stream].count("length") == 2
            assert process.wait(60) == 0
        finally:
            process.kill()
    assert "Compiling jit" in before
    assert "Compiling" not in after.result()


def use_every_feature(client, name):
    assert fetch(client, "/v1/models")[0] == 401
    prompt = [1, *range(3, 40)] * 8
    (choice,) = client.completions.create(model=name, prompt=prompt, echo=True, logprobs=20, max_tokens=1).choices
    want = jax.jit(models.CausalLM.log_probs)(models.load(CHECKPOINT), jax.numpy.array([prompt]))[0, 1:].tolist()
    assert choice.logprobs.token_logprobs[1:-1] == pytest.approx(want, abs=1e-4)
    assert choice.logprobs.token_logprobs[-1] == max(choice.logprobs.top_logprobs[-1].values())

    replies = [client.completions.create(model=name, prompt=prompt, stop="zz") for _ in range(3)]
    assert replies[2].usage.prompt_tokens_details.cached_tokens > 0
    assert replies[2].choices[0].text == replies[0].choices[0].text

    sampled = {"n": 2, "seed": 1, "temperature": 5, "top_p": 0.9, "presence_penalty": 1, "max_tokens": 20}
    first, again = (client.chat.completions.create(model=name, messages=HELLO, **sampled).choices for _ in range(2))
    assert first == again
    assert first[0].message != first[1].message
    with pytest.raises(openai.BadRequestError, match="has token 40"):
        client.completions.create(model=name, prompt=[40])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--api-key", ""], "not empty"),
        (["--port", "70000"], "--port is 70000"),
        (["--max-queue", "-1"], "--max-queue is -1"),
        (["--tensor-parallel", "99"], "--tensor-parallel is 99"),
        ([], "cannot listen on 127.0.0.1"),
    ],
)
def test_a_bad_option_is_a_message_before_the_model_loads(tmp_path, capsys, options, message):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SystemExit, match="1"):
        main(["serve", str(tmp_path), "--port", str(taken.getsockname()[1]), *options])
    assert message in capsys.readouterr().err


def test_a_real_model_gives_the_text_of_transformers(serve, capsys, monkeypatch):
    torch = pytest.importorskip("torch", reason="the comparisons with transformers need PyTorch")
    name, prompt = "HuggingFaceTB/SmolLM2-135M-Instruct", "What is the capital of France? Answer in one sentence."
    try:
        folder = huggingface_hub.snapshot_download(name, allow_patterns=["*config.json", "tokenizer.json", "model.s*"])
    except OSError:
        pytest.skip("the Hugging Face hub is out of reach")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "user", "content": prompt}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    length = inputs["input_ids"].shape[1]
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    new = theirs.generate(**inputs, max_new_tokens=24, do_sample=False)[0, length:]
    want = tokenizer.decode(new, skip_special_tokens=True)
    assert "Paris" in want

    monkeypatch.setattr(checkpoint, "keep_compiled_programs", lambda: None)
    main(["generate", name, prompt, "--chat", "--dtype", "float32", "--max-new-tokens", "24"])
    assert capsys.readouterr().out == want + "\n"

    # This engine has the sizes of the command's, so it shares the programs.
    ours = checkpoint.open_tokenizer(Arguments("serve"), folder, None)
    engine = engine_for(models.load(folder, param_dtype="float32"), [range(length)], 24, tokenizer=ours)
    _, client = serve(engine, ours, name=name)
    options = {"model": name, "messages": chat, "temperature": 0, "max_tokens": 24}
    reply = client.chat.completions.create(**options)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (want, "stop")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (length, len(new))
    chunks = client.chat.completions.create(stream=True, **options)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == want
