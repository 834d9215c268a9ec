"""The plain parts inside what peft has wrapped, and the arguments that they take."""

import inspect
from typing import Any


def unadapted(model: Any) -> Any:
    """The `transformers` model inside a peft one."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def without_cache(model: Any) -> dict[str, bool]:
    """Arguments for a single pass. With a cache each block compiles apart, and packed rows see each other."""
    arguments = inspect.signature((plain := unadapted(model)).forward).parameters
    passes_it_on = getattr(plain, "can_generate", bool)() and any(a.kind is a.VAR_KEYWORD for a in arguments.values())
    return {"use_cache": False} if "use_cache" in arguments or passes_it_on else {}


def plain_layer(layer: Any) -> Any:
    """Of an embedding or a head in which peft trains some tokens' rows."""
    return layer.original_module if hasattr(layer, "token_adapter") else layer
