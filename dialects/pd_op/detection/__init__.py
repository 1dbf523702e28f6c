"""The ops of object detectors. A box is a row of its left, top, right and bottom."""
