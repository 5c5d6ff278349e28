"""The files that `replay` reads: one module for each form. A reader raises ValueError with what is wrong."""
