"""Each family of operators: its arguments, shapes, gradients and self-test cases."""
