"""The state of a torch module, under the names that its weights have without any wrapper."""

import sys
from collections import OrderedDict
from typing import Any

_COMPILED = "_orig_mod"  # The wrapper of `torch.compile` has its module under this name.


def is_module(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)


def state_of(module: Any) -> Any:
    """Return `state_dict()` without the prefixes that DDP and `torch.compile` add to the names.

    A trainer and an engine wrap the same model in different ways.
    """
    nn = sys.modules["torch"].nn
    wrappers = nn.parallel.DistributedDataParallel, nn.DataParallel
    while isinstance(module, wrappers) or _COMPILED in module._modules:
        module = module.module if isinstance(module, wrappers) else module._modules[_COMPILED]
    state = module.state_dict()
    if not any(_COMPILED in name for name in state):
        return state
    plain: Any = _renamed(state)
    if hasattr(state, "_metadata"):
        plain._metadata = _renamed(state._metadata)
    return plain


def _renamed(by_name: dict[str, Any]) -> OrderedDict[str, Any]:
    return OrderedDict(
        (".".join(part for part in name.split(".") if part != _COMPILED), value)
        for name, value in by_name.items()
    )
