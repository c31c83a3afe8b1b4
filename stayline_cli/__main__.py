from stayline_cli.main import main

main()
