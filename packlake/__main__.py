from packlake._cli import run

run()
