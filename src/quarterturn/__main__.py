from quarterturn.cli.main import main

main()
