"""Reading NWB recordings, and cutting them into the benchmark's trials."""
