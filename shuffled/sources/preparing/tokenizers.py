"""What a pickle gets wrong about the tokenizers of Hugging Face, which most functions use."""

import sys
from typing import Any

_NO_SETTINGS = "deprecation_warnings", "local_files_only"


def is_backend(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("tokenizers"), "Tokenizer", ()))


def reduced(backend: Any) -> tuple[Any, ...]:
    """Reduce a `tokenizers.Tokenizer`, whose own pickle loses `encode_special_tokens`."""
    state = backend.to_str(), getattr(backend, "encode_special_tokens", False)
    return _backend, (type(backend), *state)


def _backend(kind: Any, text: str, encodes_special_tokens: bool) -> Any:
    backend = kind.from_str(text)
    if encodes_special_tokens:
        backend.encode_special_tokens = True
    return backend


def lasting_state(value: object) -> dict[str, Any] | None:
    """Return the state of a tokenizer of transformers, without what its calls leave behind.

    Each call sets the truncation and the padding of the backend, with which its text begins.
    """
    if not any(kind.__name__ == "PreTrainedTokenizerBase" for kind in type(value).__mro__):
        return None
    state = {key: each for key, each in vars(value).items() if key not in _NO_SETTINGS}
    given = state.get("init_kwargs", {}).items()
    state["init_kwargs"] = {key: each for key, each in given if key not in _NO_SETTINGS}
    if is_backend(backend := state.get("_tokenizer")):
        text = backend.to_str()  # type: ignore[union-attr]
        state["_tokenizer"] = text[max(0, text.find('"added_tokens"')) :].encode()
    return state
