"""What to do about a job, as pure functions over our own types. Start with `decision.py`.

Nothing here knows how a backend spells things. A backend describes what it sees as a `World`, and
carries out the `Actions` that it is given.
"""
