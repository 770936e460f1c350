"""Finds the linear layers that choose experts. A small error there changes the choice, so they stay dense and exact."""

from torch import nn

from qtrain.layers.experts.stacks import is_experts


def router_linears(root: nn.Module) -> set[str]:
    """Their paths, as in a model without adapters. Most families' routers are no `nn.Linear`, and so need no care."""
    found = set()
    for path, parent in root.named_modules():
        for name, child in parent.named_children() if any(map(is_experts, parent.children())) else ():
            if "router" in name or name == "gate":
                linears = child.named_modules(prefix=f"{path}.{name}".lstrip("."))
                found |= {name for name, part in linears if isinstance(part, nn.Linear)}
    return found
