from harl.cli import main

main(prog_name="harl")
