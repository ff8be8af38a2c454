"""The `harl` command. A board has none of the tuner's libraries, so `serve` is started apart."""

import sys


def main() -> None:
    if sys.argv[1:2] == ["serve"]:
        from harl.measure.rpc import server

        server.main(sys.argv[2:])
    else:
        from harl import cli

        cli.main(prog_name="harl")


if __name__ == "__main__":
    main()
