import pytest

pytest.register_assert_rewrite("tests.contract.checks", "tests.contract.driver", "tests.contract.wire")
