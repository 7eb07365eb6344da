"""The chaos test: hosts check every block while a seed breaks the target. See docs/testing.md."""
