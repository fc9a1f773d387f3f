"""The refund shop of `duly demo`: its backend, its tools and its scenarios."""
