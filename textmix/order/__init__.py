"""Which records come when, for a lane and an epoch. These are functions of numbers alone."""
