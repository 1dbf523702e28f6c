"""`pirkit-reduce`: cut a failing program down to a few ops."""
