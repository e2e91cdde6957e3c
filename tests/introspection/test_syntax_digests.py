import runpy

import pytest

from fastload.introspection.syntax_digests import digest_function


@pytest.mark.parametrize(
    ("first", "second", "is_equal"),
    [
        ("return x[1:]", "'Docstring.'\n    return (x[1 :])  # Comment.", True),
        ("return x[1:]", "return x[:1]", False),
        ("return x[::-1]", "return x[:-1]", False),
        ("return b'a'", "return b'b'", False),
        ("return None", "return ...", False),
        ("if x:\n        a()\n        b()", "if x:\n        a()\n    else:\n        b()", False),
    ],
)
def test_digest_changes_only_with_the_syntax_tree(tmp_path, first, second, is_equal):
    digests = []
    for index, body in enumerate((first, second)):
        (path := tmp_path / f"{index}.py").write_text(f"def function(x):\n    {body}\n")
        digests.append(digest_function(runpy.run_path(path)["function"]))
    assert None not in digests
    assert (digests[0] == digests[1]) == is_equal
