"""Programs as objects, in the spelling of `paddle.pir`."""
