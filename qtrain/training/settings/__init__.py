"""Every command's settings. Each field is a flag and a YAML key, and its docstring is its help."""

from qtrain.training.settings.data import DataSettings, ShowDataSettings
from qtrain.training.settings.export import MergeSettings, QuantizeSettings
from qtrain.training.settings.inference import CacheSettings, CalibrateKvSettings, EvalSettings, GenerateSettings
from qtrain.training.settings.model import STARTER_MODEL, AdapterSettings, InspectSettings, ModelSettings
from qtrain.training.settings.train import TrainSettings

__all__ = [
    "STARTER_MODEL",
    "AdapterSettings",
    "CacheSettings",
    "CalibrateKvSettings",
    "DataSettings",
    "EvalSettings",
    "GenerateSettings",
    "InspectSettings",
    "MergeSettings",
    "ModelSettings",
    "QuantizeSettings",
    "ShowDataSettings",
    "TrainSettings",
]
