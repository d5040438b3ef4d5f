"""The hook's side of a standby, as docs/standby.md describes it.

In a running attempt, `record` notes each import of a library. In a standby, `waiting` has `preload`
repeat those, and then hides them. Once it is released, `reveal` hands each one to the script that
asks for it, or starts afresh if it would now come out differently. `guard` makes sure that starting
afresh repeats nothing that can be seen.
"""
