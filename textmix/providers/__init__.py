"""Tasks, mixtures and their registries."""
