"""Helpers without knowledge of any task."""
