"""From a split's chunks to one lane's examples: sharding, shuffling and epochs."""
