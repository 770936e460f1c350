"""A KV cache of 1 to 4 bits a value. The names in `__all__` are public; every submodule is private."""

from qtrain.kv.cache import CodebookCache
from qtrain.kv.quantizer import ProductQuantizer

__all__ = ["CodebookCache", "ProductQuantizer"]
