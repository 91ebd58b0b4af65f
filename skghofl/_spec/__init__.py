"""What statistics hold and how their rows were made, as typed values."""
