from tokenbus.cli.main import main

main()
