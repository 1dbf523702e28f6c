"""Programs, blocks, ops and values, as handles on the xDSL module."""
