"""Reading the benchmark's NWB files, and cutting them into trials by its rules."""
