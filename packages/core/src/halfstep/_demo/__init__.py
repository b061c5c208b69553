"""The small language model behind `halfstep demo`, which is also the default of `bench`."""
