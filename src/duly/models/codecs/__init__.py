"""One module for each provider API, with functions that encode a request and decode a response. None performs I/O."""
