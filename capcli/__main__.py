from capcli.cli.app import main

main()
