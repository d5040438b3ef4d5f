"""Which machines the user means. It loads nothing but the standard library."""
