"""From tasks and mixtures to compiled tasks, and the tree that the schedule mixes."""
