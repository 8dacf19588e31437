"""The kernels of rotated int8. Only a plan that has that recipe compiles them."""
