"""Several `python` commands, given as JSON, in one process or launch."""

import json
import runpy
import sys


def run_as_main(words):
    """Returns the exit code."""
    is_module, before = words[0] == "-m", sys.argv
    sys.argv = [str(word) for word in words[is_module:]]
    try:
        (runpy.run_module if is_module else runpy.run_path)(sys.argv[0], run_name="__main__")
    except SystemExit as ended:
        return ended.code
    finally:
        sys.argv = before


if __name__ == "__main__":
    for words in json.loads(sys.argv[1]):
        if code := run_as_main(words):
            sys.exit(code)
