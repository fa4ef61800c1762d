"""What is trained beside frozen weights, behind one interface."""
