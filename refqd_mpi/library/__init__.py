"""The Python interface. What is public here is exported by the package itself."""
