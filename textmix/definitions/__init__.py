"""What a task is made of, for the folders that cache it, serve it and plan it."""
