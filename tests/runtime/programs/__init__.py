"""Programs that the tests run as hosts."""
