"""Reading on the workers of a tf.data service."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, ["jobs"])  # It needs TensorFlow.
