from snn.cli import run

run()
