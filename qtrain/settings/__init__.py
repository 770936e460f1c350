"""Private. Every command's settings. Each field is a flag and a YAML key, and its docstring is its help."""

from qtrain.settings.data import DataSettings
from qtrain.settings.export import MergeSettings, QuantizeSettings
from qtrain.settings.inference import CacheSettings, CalibrateKvSettings, EvalSettings, GenerateSettings
from qtrain.settings.model import STARTER_MODEL, AdapterSettings, InspectSettings, ModelSettings
from qtrain.settings.train import ShowDataSettings, TrainSettings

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
