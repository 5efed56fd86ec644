"""textmix turns raw text into packed, fixed-shape training batches.

The public names are listed in `__init__.pyi`. They load on first use, so that the command can
answer `--help` without importing TensorFlow.
"""

import lazy_loader as _lazy_loader

__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)
