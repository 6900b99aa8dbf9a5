"""The `into` of a load, and what modules need so that they really use what is loaded."""

import itertools
import sys
from collections.abc import Iterator
from typing import Any

from shuffled.base import collector
from shuffled.client.weights.modules import is_module, state_of
from shuffled.client.weights.slices import is_tensor
from shuffled.rows.conversion import trees


def check_into(into: Any) -> None:
    if not (isinstance(into, dict) or is_module(into)):
        raise TypeError(
            "into must be a module, or a dict such as the result of state_dict(), not "
            f"{type(into).__name__}"
        )
    for path, value in trees.leaves(into):
        if is_tensor(value) or is_module(value):
            continue
        if callable(value) or hasattr(value, "state_dict"):
            raise TypeError(
                f"{trees.name_of(path)} in into is of type {type(value).__name__}, which cannot be "
                "filled: pass the result of state_dict()"
            )


class Destination:
    """This has the leaves of `into`, with those of its state dict in place of each module.

    It runs hooks of the user's, so it is made and finished on the caller's thread.
    """

    @collector.paused
    def __init__(self, into: Any) -> None:
        self.tensors: dict[trees.Path, Any] = {}
        self.others: dict[trees.Path, Any] = {}  # These are plain values and empty containers.
        self.modules: dict[trees.Path, tuple[Any, dict[str, Any]]] = {}  # Each has its state dict.
        self._add(into, ())
        try:
            _reshard_owners(self.tensors)
        except AttributeError as error:
            # A module's `state_dict` has just resharded it.
            if any(hasattr(value, "placements") for _, value in trees.leaves(into)):
                raise TypeError(
                    "with this version of PyTorch, shuffled cannot tell whether FSDP would use the "
                    "DTensors in into: pass the module itself"
                ) from error

    def _add(self, tree: Any, root: trees.Path) -> None:
        for path, value in trees.leaves(tree, root, with_empty=True):
            if is_tensor(value):
                self.tensors[path] = value
            elif not is_module(value):
                self.others[path] = value
            else:
                self.modules[path] = value, (state := state_of(value))
                self._add(state, path)

    def finish(self, state: Any) -> None:
        """Give the loaded state to each module whose state dict is more than its own tensors.

        Such a dict has extra state, or the copies that a hook has made, as those of FSDP1 do.
        """
        for root, (module, given) in self.modules.items():
            own = set(map(_identity, itertools.chain(module.parameters(), module.buffers())))
            if not own.issuperset(map(_identity, given.values())):
                loaded, whole = trees.find(state, root, {}), module.state_dict()
                for wrapped_name, name in zip(list(whole), given, strict=True):
                    whole[wrapped_name] = loaded.get(name, whole[wrapped_name])
                module.load_state_dict(whole)


def _reshard_owners(tensors: dict[trees.Path, Any]) -> None:
    """Make FSDP2 drop its gathered copies of these tensors.

    After a forward pass, its root computes with such copies until it is resharded. `state_dict`
    does that, but a dict from an earlier call would be filled without any effect on the model.
    """
    if not (gathered := list(_gathered_parameters())):
        return
    paths = {_identity(value): path for path, value in tensors.items()}
    for _, parameter in gathered:
        copy = getattr(parameter, "_unsharded_param", None)
        if copy is not None and (path := paths.get(_identity(copy))):
            raise TypeError(
                f"{trees.name_of(path)} in into is a copy that FSDP has gathered and will drop: "
                "pass the module itself, or its state_dict()"
            )
    for module in {module for module, each in gathered if _identity(each.sharded_param) in paths}:
        module.reshard()


def _identity(tensor: Any) -> int:
    """Identify a tensor by its storage. Addresses would not do, since an empty shard has none.

    All ranks must reshard alike, or only some would gather at the next forward pass.
    """
    local = getattr(tensor, "_local_tensor", tensor)
    has_storage = getattr(local, "layout", None) is sys.modules["torch"].strided
    return int(local.untyped_storage()._cdata) if has_storage else 0


def _gathered_parameters() -> Iterator[tuple[Any, Any]]:
    """Yield FSDP2's records of gathered parameters with their modules. torch has no API for it."""
    if (states := sys.modules.get("torch.distributed._composable_state")) is None:
        return
    for module in list(states._module_state_mapping):
        if not hasattr(module, "reshard"):
            continue
        state = module._get_fsdp_state()
        groups = getattr(state, "_fsdp_param_groups", None)
        for group in filter(None, [state._fsdp_param_group] if groups is None else groups):
            if not group.is_sharded:
                yield from ((module, parameter) for parameter in group.fsdp_params)
