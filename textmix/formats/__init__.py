"""File formats: from bytes to chunks of Arrow columns."""
