"""The edge at which textmix meets TensorFlow.

Other folders write `tfdata.bridge.as_dataset(...)`. That imports the module, and TensorFlow with
it, on first use. Only `extending` can be imported without TensorFlow.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
