"""Programs, blocks, ops and values, as handles on the xDSL module.

`cursor` and `editing` work on xDSL's nodes. `program`, `operation` and `value` hold what each object does by itself,
and `graph` derives the public classes from those, with the ways from one to another.
"""
