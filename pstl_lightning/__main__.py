import gc
import io
import sys
from importlib import import_module

from pstl_lightning.cli import TRANSFER_COMMANDS, main

if __name__ == "__main__":
    if isinstance(sys.stdout, io.TextIOWrapper):  # On Windows, a pipe's encoding lacks most letters.
        sys.stdout.reconfigure(errors="backslashreplace")
    if TRANSFER_COMMANDS.intersection(sys.argv[1:2]):
        # Lightning's imports make very many lasting objects, which the collector would visit again and again.
        gc.disable()
        import_module("pytorch_lightning")
        gc.freeze()
        gc.enable()
    main()
