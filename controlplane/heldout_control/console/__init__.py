"""The console: pages that the service renders under /console."""
