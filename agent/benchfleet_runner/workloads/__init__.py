"""The loops that drive a model. Plain inference, which repeats one call, is in `passes.py` and `timing.py`."""
