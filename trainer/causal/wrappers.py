"""The plain parts inside what peft has wrapped."""

from typing import Any


def unadapted(model: Any) -> Any:
    """The `transformers` model inside a peft one."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def plain_layer(layer: Any) -> Any:
    """Of an embedding or a head in which peft trains some tokens' rows."""
    return layer.original_module if hasattr(layer, "token_adapter") else layer
