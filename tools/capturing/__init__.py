"""From a `paddle.nn.Layer` to a program."""
