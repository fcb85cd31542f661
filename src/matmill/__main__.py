from matmill.cli.main import main

main()
