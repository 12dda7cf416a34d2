from packlake._cli import main

main()
