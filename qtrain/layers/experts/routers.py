"""Finds the linear layers that choose experts. A small error there changes the choice, so they stay dense and exact."""

from torch import nn

from qtrain.layers.experts.stacks import holds_experts


def router_modules(root: nn.Module) -> dict[str, nn.Module]:
    """Routers, their parts and the gates of shared experts, by their paths."""
    found: dict[str, nn.Module] = {}
    for path, parent in root.named_modules():
        for name, child in parent.named_children() if any(map(holds_experts, parent.children())) else ():
            if "router" in name or name.endswith("gate"):
                found.update(child.named_modules(prefix=f"{path}.{name}".lstrip(".")))
    return found


def router_linears(root: nn.Module) -> set[str]:
    """Most families' routers are no `nn.Linear`, and so need no care."""
    return {path for path, module in router_modules(root).items() if isinstance(module, nn.Linear)}
