"""What may be sent between processes: a module for each kind of child, with both directions.

Messages are TypedDicts, so they cost nothing at run time. Receivers `match` on the tag, and mypy
reports an event that has no case.
"""
