"""These tests need PyTorch, transformers and TRL. `make test` gives them an environment."""

import importlib.util

collect_ignore_glob = [] if importlib.util.find_spec("trl") else ["test_*.py"]
