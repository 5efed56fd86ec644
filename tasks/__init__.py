"""Ready tasks. Importing one of these modules registers its tasks, and touches no file."""
