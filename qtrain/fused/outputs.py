"""Builds transformers' outputs anew."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any


def output_of(kind: Any, values: Mapping[str, Any]) -> Any:
    """An output may hold more than its class's fields, such as the routers' logits that hooks collected."""
    declared = {field.name for field in fields(kind)}
    output = kind(**{name: value for name, value in values.items() if name in declared})
    for name in values.keys() - declared:
        if values[name] is not None:
            output[name] = values[name]
    return output
