from streamkm.cli.app import main

main()
