import os

__version__ = os.environ.get("STANDIN_BINDINGS", "12.9.0")
