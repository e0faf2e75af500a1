"""Getting stored weights and optimizer state from rank 0, which alone reads checkpoints, to every rank."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from configurator import Values
from model import Transformer
from parts.assembly import build_model, check_weights_fit, variant_names
from parts.checkpoint import check_probe
from parts.distributed import World, local_part
from parts.files import Checkpoint
from parts.optimizers import resumed_groups


def build_initial_model(settings: Values, base: Checkpoint | None, world: World) -> Transformer:
    """A new model on the CPU. For a fine-tune, rank 0's has the weights of the `base`."""
    built = []

    def build_on_rank_0() -> None:
        if not base:
            return built.append(build_model(settings))
        # A variant such as lora is applied after the base's weights are loaded.
        added = set(variant_names(settings["variants"])) - set(variant_names(base["settings"]["variants"]))
        built.append(build_model(settings, base.pop("model"), list(added)))
        check_probe(built[0], base, settings["allow_changed_model"])

    world.on_main(build_on_rank_0)
    if world.rank == 0:
        return built.pop()
    # With FSDP, the other ranks never hold the whole model.
    with torch.device("meta" if settings["fsdp"] else "cpu"):
        return build_model(settings)


def distribute_checkpoint(
    saved: Checkpoint, model: Transformer, optimizer: Optimizer, settings: Values, world: World
) -> Checkpoint:
    """`saved` with the state dicts that this rank must load. With FSDP, they hold only this rank's shards."""
    # Only rank 0 has these two. They are sent one tensor at a time, so that no other rank ever holds them whole.
    stored_weights = saved.pop("model", {})
    stored_optimizer = saved.pop("optimizer", {})

    def receive(stored: dict, key: str, like: Tensor) -> object:
        def read() -> object:
            value = stored.pop(key)
            return value() if callable(value) else value  # A sharded checkpoint reads a tensor only when called.

        value = world.on_main(read)
        return local_part(value, like) if isinstance(value, Tensor) else value

    world.on_main(lambda: check_weights_fit(model, stored_weights))
    weights = {name: receive(stored_weights, name, like) for name, like in model.state_dict().items()}

    # A different optimizer starts with no state.
    optimizer_state = optimizer.state_dict()
    if all(saved["settings"][key] == settings[key] for key in ("optimizer", "optimizer_args")):
        stored_groups = world.on_main(lambda: stored_optimizer["param_groups"])
        optimizer_state["param_groups"] = resumed_groups(optimizer_state["param_groups"], stored_groups)
        parameters = [weight for group in optimizer.param_groups for weight in group["params"]]
        names = world.on_main(lambda: {index: list(state) for index, state in stored_optimizer["state"].items()})
        for index in names:
            stored = stored_optimizer.get("state", {}).get(index, {})
            optimizer_state["state"][index] = {name: receive(stored, name, parameters[index]) for name in names[index]}
    return saved | {"model": weights, "optimizer": optimizer_state}
