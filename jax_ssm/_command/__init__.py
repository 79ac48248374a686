"""The arguments of `python -m jax_ssm`."""

import argparse
import os
from collections.abc import Sequence

from jax_ssm._command import info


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
        from jax_ssm._command import generate
    except ModuleNotFoundError as error:
        parser.exit(1, f'generate: {error}. Install the extra: pip install "jax_ssm[models]".\n')
    try:
        generate.run(arguments)
    except (FloatingPointError, OSError, ValueError) as error:
        parser.exit(1, f"{error}\n")
    except KeyboardInterrupt:
        parser.exit(130, "\n")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m jax_ssm")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="print versions, devices, and what serves each op here and why")
    add = commands.add_parser("generate", help="continue a prompt with a pretrained model").add_argument
    add("model", help="a checkpoint's folder, or its id on the Hugging Face hub")
    add("prompt")
    add("--chat", action="store_true", help="send the prompt as a user's message, through the chat template")
    add("--max-new-tokens", type=int, default=128, metavar="N", help="default: %(default)s")
    add("--temperature", type=float, default=0.0, metavar="T", help="above 0, sample (default: take the likeliest)")
    add("--top-k", type=int, metavar="K")
    add("--top-p", type=float, metavar="P")
    add("--num-beams", type=int, default=1, metavar="N")
    add("--seed", type=int, default=0, help="for sampling")
    add("--dtype", choices=["float32", "bfloat16", "float16"], help="of the weights (default: the checkpoint's)")
    add("--revision", help="a branch, tag or commit of the model on the hub (default: its main branch)")
    add("--tokenizer", metavar="SOURCE", help="a folder or hub id, for a checkpoint that has no tokenizer")
    add("--implementation", choices=["cuda", "xla"], help="default: the kernels on an NVIDIA GPU, XLA elsewhere")
    return parser
