"""The HTTP client for a control plane on another machine."""
