"""The arguments of `python -m jax_ssm`."""

import argparse
import importlib
import os
from collections.abc import Callable, Sequence

from jax_ssm._command import info

_EXTRAS = {"generate": "models", "serve": "serve"}


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    arguments = parser.parse_args(argv)
    if arguments.command == "info":
        print(info.report())
        return
    os.environ.setdefault(
        "TRANSFORMERS_NO_ADVISORY_WARNINGS", "1"
    )  # such as that PyTorch, which we do not need, is absent
    try:
        command = importlib.import_module(f"{__name__}.{arguments.command}")
    except ModuleNotFoundError as error:
        extra = _EXTRAS[arguments.command]
        parser.exit(1, f'{arguments.command}: {error}. Install the extra: pip install "jax_ssm[{extra}]".\n')
    try:
        command.run(arguments)
    except (FloatingPointError, OSError, ValueError) as error:
        parser.exit(1, f"{error}\n")
    except KeyboardInterrupt:
        parser.exit(130, "\n")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m jax_ssm")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="print versions, devices, and what serves each op here and why")

    add = commands.add_parser("generate", help="continue a prompt with a pretrained model").add_argument
    _add_checkpoint(add)
    add("prompt")
    add("--chat", action="store_true", help="send the prompt as a user's message, through the chat template")
    add("--max-new-tokens", type=int, default=128, metavar="N", help="default: %(default)s")
    add("--temperature", type=float, default=0.0, metavar="T", help="above 0, sample (default: take the likeliest)")
    add("--top-k", type=int, metavar="K")
    add("--top-p", type=float, metavar="P")
    add("--num-beams", type=int, default=1, metavar="N")
    add("--seed", type=int, default=0, help="for sampling")

    add = commands.add_parser("serve", help="serve a pretrained model over HTTP, in OpenAI's protocol").add_argument
    _add_checkpoint(add)
    add("--host", default="127.0.0.1", help="default: %(default)s, which only this machine can reach")
    add("--port", type=int, default=8000, help="default: %(default)s; 0 takes a free one")
    add(
        "--api-key",
        default=os.environ.get("JAX_SSM_API_KEY"),
        metavar="KEY",
        help="which all but /health then needs (default: the variable JAX_SSM_API_KEY)",
    )
    add("--max-length", type=int, metavar="N", help="of a prompt with its answer (default: suits the model and memory)")
    add("--max-requests", type=int, metavar="N", help="that run at once (default: suits the model and memory)")
    add(
        "--max-queue", type=int, default=1024, metavar="N", help="further requests that may wait (default: %(default)s)"
    )
    add("--tensor-parallel", type=int, default=1, metavar="N", help="how many devices share the model")
    return parser


def _add_checkpoint(add: Callable[..., object]) -> None:
    add("model", help="a checkpoint's folder, or its id on the Hugging Face hub")
    add("--dtype", choices=["float32", "bfloat16", "float16"], help="of the weights (default: the checkpoint's)")
    add("--revision", help="a branch, tag or commit of the model on the hub (default: its main branch)")
    add("--tokenizer", metavar="SOURCE", help="a folder or hub id, for a checkpoint that has no tokenizer")
    add("--implementation", choices=["cuda", "xla"], help="default: the kernels on an NVIDIA GPU, XLA elsewhere")
