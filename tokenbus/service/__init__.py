"""Runs an API call from decoding to storage, for both ingress and jobs processes."""
