"""What feature memory is used for."""
