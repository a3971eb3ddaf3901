"""The supervisor: the process that `trtd run` is, with the daemon as its child.

It imports only the standard library, and all of that at its start: it must stay small, and it
outlives the environment that it came from.
"""
