"""What the fork server does once, and every rank would otherwise do for itself."""

import atexit
import gc
from importlib import import_module
from importlib.util import find_spec

import torch

from qtrain.checkpoints.skeleton import build_skeleton, tensor_renamer
from support.models import tiny_model
from support.plots import draw_no_losses

import_module("support.watched")
import_module("qtrain.training.loop")
draw_no_losses(setattr)
tensor_renamer(build_skeleton(tiny_model().config, torch.float32))  # compiles a thousand patterns
if find_spec("deepspeed"):
    import_module("deepspeed.runtime.zero.muon.muon_optimizer")  # which imports torch's compiler
    len(import_module("deepspeed.ops").__compatible_ops__)  # which probes for C++ libraries
gc.freeze()  # or each rank's collector would copy every page
atexit.register(gc.unfreeze)
