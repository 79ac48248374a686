"""Trains a hybrid of Mamba-2 and attention on a data × tensor × time mesh, and resumes from its last checkpoint.

    python examples/train_distributed.py book.txt /checkpoints --mesh 2 2 2

On several hosts, run it on each with `--coordinator HOST:PORT --processes N --process-id I` and a shared folder. The
model reads bytes. A batch depends only on its step, so a run may stop at any time and go on, on any mesh.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx
from jax import Array
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jax_ssm.models import CausalLM
from jax_ssm.nn import MeshAxes


def parse_arguments(words: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="a file to learn from")
    parser.add_argument("checkpoints", type=Path, help="a folder to save to and resume from")
    parser.add_argument("--mesh", type=int, nargs=3, default=(1, 1, 1), metavar=("DATA", "TENSOR", "TIME"))
    parser.add_argument("--width", type=int, default=512, help="a multiple of 32")
    parser.add_argument("--layers", type=int, default=8, help="the second of every four is attention")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--length", type=int, default=4096)
    parser.add_argument("--dtype", default="bfloat16", help="to compute in; the weights are float32")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--save-every", type=int, default=100)
    parser.add_argument("--coordinator", help="HOST:PORT of process 0")
    parser.add_argument("--processes", type=int)
    parser.add_argument("--process-id", type=int)
    arguments = parser.parse_args(words)
    if not arguments.text.is_file() or arguments.text.stat().st_size <= arguments.length:
        parser.error(f"{arguments.text} must be a file of more than --length, {arguments.length}, bytes")
    return arguments


@nnx.jit(static_argnums=(0, 1, 2))
def build(width: int, layers: int, dtype: str) -> tuple[CausalLM, nnx.Optimizer]:
    config = {
        "model_type": "bamba",
        "vocab_size": 256,
        "hidden_size": width,
        "intermediate_size": 2 * width,
        "num_hidden_layers": layers,
        "attn_layer_indices": list(range(1, layers, 4)),
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "mamba_n_heads": 16,
        "mamba_d_state": min(width // 4, 128),
    }
    model = CausalLM(config, dtype=dtype, mesh_axes=MeshAxes(fsdp="data", tensor="tensor"), rngs=nnx.Rngs(0))
    return model, nnx.Optimizer(model, optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3)), wrt=nnx.Param)


def batch_at(step: int, text: np.ndarray, rows: int, length: int) -> Array:
    """Rows of tokens. Each process reads only its own devices' parts."""
    places = np.random.default_rng(step).integers(text.size - length, size=(rows, 1)) + np.arange(length)
    sharding = NamedSharding(jax.sharding.get_mesh(), PartitionSpec("data", "time"))
    return jax.make_array_from_callback(places.shape, sharding, lambda part: text[places[part]].astype(np.int32))


@nnx.jit(donate_argnums=(0, 1))
def train_step(model: CausalLM, optimizer: nnx.Optimizer, tokens: Array) -> Array:
    # The mesh is Explicit and the tokens are sharded on time, so every layer splits time without being asked.
    loss, gradients = nnx.value_and_grad(lambda model: model.loss(tokens))(model)
    optimizer.update(model, gradients)
    return loss


@jax.jit
def is_finite(state: nnx.State) -> Array:
    return jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves(state)]).all()


def open_checkpoints(folder: Path) -> ocp.CheckpointManager:
    options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
    return ocp.CheckpointManager(folder.absolute(), options=options)


def train(arguments: argparse.Namespace, manager: ocp.CheckpointManager) -> None:
    text = np.memmap(arguments.text, np.uint8, mode="r")
    model, optimizer = build(arguments.width, arguments.layers, arguments.dtype)
    both = nnx.Dict(model=model, optimizer=optimizer)
    done = manager.latest_step() or 0
    if done:
        nnx.update(both, manager.restore(done, args=ocp.args.StandardRestore(nnx.state(both))))
    for step in range(done + 1, arguments.steps + 1):
        loss = float(train_step(model, optimizer, batch_at(step, text, arguments.batch, arguments.length)))
        if jax.process_index() == 0:
            print(f"step {step}: loss {loss:.6f}", flush=True)
        if not np.isfinite(loss):
            raise SystemExit(f"The loss of step {step} is not finite, so training stops.")
        if step % arguments.save_every == 0 or step == arguments.steps:
            state = nnx.state(both)
            if not is_finite(state):  # the loss is from before the update, and a run resumes from its last save
                raise SystemExit(f"The update of step {step} is not finite, so training stops.")
            manager.save(step, args=ocp.args.StandardSave(state))


def main() -> None:
    arguments = parse_arguments()
    if arguments.coordinator:
        jax.distributed.initialize(
            arguments.coordinator, arguments.processes, arguments.process_id, cluster_detection_method="deactivate"
        )
    mesh = jax.make_mesh(arguments.mesh, ("data", "tensor", "time"), (AxisType.Explicit,) * 3)
    with open_checkpoints(arguments.checkpoints) as manager, jax.set_mesh(mesh):
        train(arguments, manager)


if __name__ == "__main__":
    main()
