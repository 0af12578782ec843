"""What `energon-chatml demo` needs in place of downloads: drawn data, and a small processor."""
