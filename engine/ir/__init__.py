"""The immutable graph, the Editor that changes it, and the History of those changes."""
