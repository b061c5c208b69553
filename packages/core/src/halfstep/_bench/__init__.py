"""Times, weighs and compares the precisions of one backend on one model."""
