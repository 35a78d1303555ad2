"""What a rank trains."""
