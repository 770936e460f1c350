import threading

import pytest

from qtrain.fused import layer


@pytest.fixture
def shapes(monkeypatch):
    """Of the layers' inputs, but for the proof's. A hook could not tell them, since it keeps the padding."""
    seen, run_layer = set(), layer._run_layer

    def watched(run, module, forward, args, kwargs, hidden, *more, **options):
        if threading.current_thread() is threading.main_thread():
            seen.add(tuple(hidden.shape[:2]))
        return run_layer(run, module, forward, args, kwargs, hidden, *more, **options)

    monkeypatch.setattr(layer, "_run_layer", watched)
    return seen
