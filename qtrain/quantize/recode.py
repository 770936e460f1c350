"""Chooses new codes on a matrix's own grid, for targets that may lie far less than a step from its present values.

Rounding to the nearest would then give the old codes back. A few must move by a whole step on behalf of the rest.
"""

from functools import partial

import torch
from torch import Tensor

from qtrain.formats.grid import Grid
from qtrain.quantize.feedback import Feedback, diagonal_blocks
from qtrain_kernels.feedback import round_in_steps

_SHORTLIST = 8  # the places in a row whose moves are worked out exactly
_MOST_MOVES = 128  # in a row


def round_at_random(grid: Grid, targets: Tensor, random: torch.Generator) -> Tensor:
    """Stochastic rounding: the code beyond the target is taken just so often that the mean value reaches it."""
    codes = grid.nearest(targets, grid.codes)
    rest = targets - grid.values(codes)
    beyond, moves = grid.neighbours(codes, rest)
    chances = rest.square().sum(-1) / moves.mul_(rest).sum(-1)  # above 1, or NaN, where the grid ends before the target
    draws = torch.rand(codes.shape, generator=random, device=codes.device)
    return torch.where((draws < chances) & (chances <= 1), beyond, codes)


def round_for_inputs(grid: Grid, targets: Tensor, hessian: Tensor) -> Tensor:
    """Lower the error of the outputs, given the damped Hessian of what the grid's values multiply."""
    codes = _round_with_feedback(grid, targets, hessian)
    errors = ((targets - grid.values(own)).flatten(1) for own in (codes, grid.codes))
    new, old = ((error @ hessian).mul_(error).sum(1, keepdim=True) for error in errors)
    # On a coarse grid, feedback can leave a row worse off than it was.
    return _improve(grid, torch.where(new < old, codes, grid.codes), targets, hessian)


def _round_with_feedback(grid: Grid, targets: Tensor, hessian: Tensor) -> Tensor:
    order = hessian.diagonal().view(-1, grid.step).sum(1).argsort(descending=True, stable=True)
    columns = torch.arange(len(hessian), device=order.device).view(-1, grid.step)[order].flatten()
    feedback = Feedback(targets.flatten(1)[:, columns], hessian[columns[:, None], columns], 0, grid.step)
    places = iter(order.tolist())

    def nearest(lines: Tensor) -> tuple[Tensor, Tensor]:
        at = slice(None), next(places)
        codes = grid.nearest(lines.T, grid.codes[at], at)
        return codes[None], grid.values(codes, at).T

    codes = feedback.round(0, len(columns), partial(round_in_steps, step=grid.step, nearest=nearest))
    return codes[order.argsort()].T.contiguous()


def _improve(grid: Grid, codes: Tensor, targets: Tensor, hessian: Tensor) -> Tensor:
    """Make the one move in each row that lowers its error most, until none does.

    Feedback meets the places in a fixed order, and so passes over most of the few at which a whole step would pay.
    """
    blocks, spacing = diagonal_blocks(hessian, grid.step), grid.spacing(codes)
    pulls = ((targets - grid.values(codes)).flatten(1) @ hessian).view_as(targets)  # half the error's descent
    half_costs = spacing.square() * (hessian.diagonal().view(-1, grid.step).mean(1) / 2)
    rows = torch.arange(len(codes), device=codes.device)
    for _ in range(_MOST_MOVES):
        strengths = pulls[..., 0].abs() if grid.step == 1 else pulls.norm(dim=-1)
        places = strengths.mul_(spacing).sub_(half_costs).topk(min(_SHORTLIST, len(blocks))).indices
        at, directions = (rows[:, None], places), pulls.take_along_dim(places[..., None], 1)
        found, moves = grid.neighbours(codes[at], directions, at)
        costs = (blocks[places] * moves[..., None] * moves[..., None, :]).sum((-2, -1))
        gains, best = (2 * (moves * directions).sum(-1) - costs).max(1)
        if not len(going_on := (gains > 0).nonzero()[:, 0]):
            break
        chosen = going_on, best[going_on]
        rows, pulls, spacing, half_costs = (part[going_on] for part in (rows, pulls, spacing, half_costs))
        codes[rows, places[chosen]] = found[chosen]
        for lane, move in enumerate(moves[chosen].T):
            pulls.flatten(1).addcmul_(move[:, None], hessian[places[chosen] * grid.step + lane], value=-1)
    return codes
