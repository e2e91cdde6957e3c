"""These need `tools/stack.sh matterport`, or `keras` for real training, and are not collected without it."""

from importlib.util import find_spec

collect_ignore_glob = ["test_*.py"] * (find_spec("mrcnn") is None)
collect_ignore_glob += ["test_keras_fit.py"] * (find_spec("tf_keras") is None)
