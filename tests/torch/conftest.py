"""These tests need PyTorch and the trainers. `make test-torch` gives them an environment."""

import importlib.util

collect_ignore_glob = [] if importlib.util.find_spec("trl") else ["test_*.py"]
collect_ignore = [
    f"test_{trainer}.py"
    for trainer in ("olmo_core", "torchtitan")
    if not importlib.util.find_spec(trainer)
]
