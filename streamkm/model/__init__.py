"""The clustering itself: arrays in, arrays out, with no I/O and no clock."""
