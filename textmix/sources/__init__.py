"""The `DataSource` classes: where examples come from."""
