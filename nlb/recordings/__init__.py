"""A lab's own recording: reading its spike times and tables, and counting its spikes in bins."""
