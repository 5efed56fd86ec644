"""From a task or mixture, and a request, to a plan."""
