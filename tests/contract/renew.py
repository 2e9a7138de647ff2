"""Rewrites what the contract holds later versions to. Run it as `python -m contract.renew`."""

import argparse
import sys
import tempfile
from pathlib import Path

from contract import elsewhere, stored, surface


def renew_surface(breaking):
    with tempfile.TemporaryDirectory() as folder, elsewhere.process_without_ray(folder) as call:
        now = surface.current(Path(folder), call)
    before = surface.from_text(surface.FILE.read_text("utf-8")) if surface.FILE.exists() else {}
    if (found := surface.breaks(before, now)) and not breaking:
        sys.exit("\n".join([*found, "Give --breaking only if no release has had these."]))
    surface.FILE.write_text(surface.as_text(now), "utf-8", newline="\n")
    return surface.FILE


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    kinds = parser.add_subparsers(dest="kind", required=True)
    kinds.add_parser("surface").add_argument("--breaking", action="store_true")
    kinds.add_parser("formats").add_argument("--replace", action="store_true")
    given = parser.parse_args(arguments)
    try:
        is_surface = given.kind == "surface"
        print("Wrote", renew_surface(given.breaking) if is_surface else stored.write(given.replace))
    except FileExistsError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
