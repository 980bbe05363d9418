"""Plain training against the methods that have nothing to tune, on small tasks of many kinds."""
