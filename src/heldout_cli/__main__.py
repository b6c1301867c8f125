from heldout_cli.main import main

main()
