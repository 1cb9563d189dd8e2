"""What operators make their plans from: launches, tile sizes, shared kernel bodies and operands."""
