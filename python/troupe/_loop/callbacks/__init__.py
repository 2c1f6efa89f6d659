"""A Loop's callbacks. Start reading at firing.py."""
