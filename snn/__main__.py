from snn.cli import main

main()
