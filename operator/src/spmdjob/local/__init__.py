"""Carries decisions out on this machine, with a supervisor process in place of each pod."""
