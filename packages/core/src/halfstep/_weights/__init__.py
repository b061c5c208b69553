"""A model's weights alone, in the files and under the names that other programs use."""
