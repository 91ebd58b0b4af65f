"""What limits disclosure: rules on rows, the secure sum and differential privacy."""
